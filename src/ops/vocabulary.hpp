// Every op that a front end may call. None is written a second time in an importer or in the builder.
#pragma once

#include "ops/activations.hpp"
#include "ops/arithmetic.hpp"
#include "ops/heads.hpp"
#include "ops/host.hpp"
#include "ops/losses.hpp"
#include "ops/movement.hpp"
#include "ops/normalization.hpp"
#include "ops/ops.hpp"
#include "ops/places.hpp"
#include "ops/pooling.hpp"
#include "ops/sampling.hpp"
#include "ops/selection.hpp"
#include "ops/shorthand.hpp"
#include "ops/spectrum.hpp"
#include "ops/training.hpp"
