// The constants of the cost model. `bench/fit_cost_model.py` fits them to an H100, and rewrites this file.
//
// Times are in microseconds. An area counts 16,384 results, and a line one row or column of a stage.
#pragma once

namespace ferrule::cuda::fitted {

// A block for each tile. Where many share an SM, its traffic with the cache decides, and where few do, their latency.
constexpr double tile_step_per_line = 0.00192;
constexpr double tile_end_per_area = 1.86;
constexpr double tile_end_per_cost = 0.0154;
constexpr double tile_merge_per_area = 2.4;
constexpr double tile_merge = 0.833;
constexpr double tile_start = 1.71;
constexpr double tile_split_start = 0.888;
constexpr double tile_start_per_split = 0.201;
constexpr double tile_step_latency = 0.0786;
constexpr double tile_ring_latency = 0.144;
constexpr double tile_latency_per_area = 0.354;
constexpr double tile_decoding = 1.26;

// Persistent blocks.
constexpr double persistent_start = 1.67;
constexpr double persistent_step_per_area = 0.294;
constexpr double persistent_step_per_line = 0.000407;
constexpr double persistent_crowded_line = 0.000865;
constexpr double persistent_turns = 1.21;
constexpr double persistent_gathering = 0.485;
constexpr double persistent_decoding = 0.487;
constexpr double persistent_end_per_area = 0.582;
constexpr double persistent_end_per_cost = 0.0377;
constexpr double persistent_end_alone = 1.62;

// Few rows with packed weights.
constexpr double few_start = 1.6;
constexpr double few_start_per_split = 0.227;
constexpr double few_block = 1.29;
constexpr double few_step_per_column = 0.00153;
constexpr double few_step_per_row = 0.000542;
constexpr double few_step_per_area = 2.44;
constexpr double few_step_latency = 0.205;

// Few columns, for each pass over 256 rows.
constexpr double narrow_start = 1.14;
constexpr double narrow_weights = 0.00218;
constexpr double narrow_step = 0.357;
constexpr double narrow_step_per_column = 0.00746;
constexpr double narrow_end_per_column = 0.00121;
constexpr double narrow_end_per_cost = 0.000199;
constexpr double narrow_pass = 0.527;
constexpr double narrow_step_latency = 0.25;

// Attention. A score costs its widths and its exponential.
constexpr double attention_per_byte = 0.00192;
constexpr double attention_exponential = 0.522;
constexpr double attention_start = 2.74;
constexpr double attention_block_keys = 141;
constexpr double attention_alone = 0.995;
constexpr double attention_not_persistent = 0.105;
constexpr double attention_not_persistent_bytes = 2.68;
constexpr double attention_persistent_start = 2.03;
constexpr double attention_persistent_keys = 256;
constexpr double attention_three_consumers = 0.8;
constexpr double attention_masked_keys = 107;

}  // namespace ferrule::cuda::fitted
