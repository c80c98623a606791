// The constants of the cost model. `bench/fit_cost_model.py` fits them to an H100, and rewrites this file.
//
// Times are in microseconds. An area counts 16,384 results, and a line one row or column of a stage.
#pragma once

namespace ferrule::cuda::fitted {

// A block for each tile. Where many share an SM, its traffic with the cache decides, and where few do, their latency.
constexpr double tile_step_per_line = 0.00191;
constexpr double tile_end_per_area = 1.29;
constexpr double tile_end_per_cost = 0.0453;
constexpr double tile_merge_per_area = 3.8;
constexpr double tile_merge = 0.871;
constexpr double tile_start = 1.32;
constexpr double tile_split_start = 0.428;
constexpr double tile_start_per_split = 0.295;
constexpr double tile_step_latency = 0.162;
constexpr double tile_ring_latency = 0.23;
constexpr double tile_latency_per_area = 0.313;
constexpr double tile_decoding = 2.5;

// Persistent blocks.
constexpr double persistent_start = 0.841;
constexpr double persistent_step_per_area = 0.362;
constexpr double persistent_step_per_line = 0.00131;
constexpr double persistent_shared_line = 1.34;
constexpr double persistent_multicast_step = 0.00789;
constexpr double persistent_gathering = 0.303;
constexpr double persistent_decoding = 0.5;
constexpr double persistent_end_per_area = 0.353;
constexpr double persistent_end_per_cost = 0.0614;
constexpr double persistent_end_alone = 2.53;

// Few rows with packed weights.
constexpr double few_start = 2.5;
constexpr double few_start_per_split = 0.15;
constexpr double few_block = 0.4;
constexpr double few_step_per_column = 0.004;
constexpr double few_step_per_row = 0.003;
constexpr double few_step_per_area = 1.2;
constexpr double few_step_latency = 0.15;

// Attention. A score costs its widths and its exponential.
constexpr double attention_per_byte = 0.000905;
constexpr double attention_exponential = 0.867;
constexpr double attention_start = 2.43;
constexpr double attention_block_keys = 198;
constexpr double attention_alone = 1;
constexpr double attention_not_persistent = 0.18;
constexpr double attention_not_persistent_bytes = 4.22;
constexpr double attention_persistent_start = 3.15;
constexpr double attention_persistent_keys = 148;
constexpr double attention_three_consumers = 0.809;
constexpr double attention_masked_keys = 194;

}  // namespace ferrule::cuda::fitted
