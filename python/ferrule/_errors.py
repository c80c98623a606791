"""The errors that Ferrule raises."""


class Error(Exception):
    """The base of every error. Raised as itself, it reports a fault in Ferrule."""

    __module__ = "ferrule"


class ModelError(Error):
    """The model cannot be read, built or compiled."""

    __module__ = "ferrule"


class OptionError(Error):
    """An option is unknown, has a bad value, or cannot be honoured on the chosen device."""

    __module__ = "ferrule"


class InputError(Error):
    """The inputs of a run do not fit the model."""

    __module__ = "ferrule"


class DeviceError(Error):
    """The device is missing, out of memory, or failed."""

    __module__ = "ferrule"


class TrainingError(Error):
    """Training cannot go on: the loss is not finite, or the processes of a job are out of step."""

    __module__ = "ferrule"


class ArtifactError(Error):
    """An artifact, its constants file or a checkpoint cannot be written or read."""

    __module__ = "ferrule"
