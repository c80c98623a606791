#pragma once

#include "ferrule/graph.hpp"
