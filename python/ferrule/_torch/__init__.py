"""The PyTorch front end. Nothing outside this folder imports PyTorch."""
