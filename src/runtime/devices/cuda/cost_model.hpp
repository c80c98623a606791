// The constants of the cost model. `bench/fit_cost_model.py` fits them to an H100, and rewrites this file.
//
// Times are in microseconds. An area counts 16,384 results, and a line one row or column of a stage.
#pragma once

namespace ferrule::cuda::fitted {

// A block for each tile. Where many share an SM, its traffic with the cache decides, and where few do, their latency.
constexpr double tile_step_per_line = 0.00179;
constexpr double tile_end_per_area = 1.89;
constexpr double tile_end_per_cost = 0.0239;
constexpr double tile_merge_per_area = 2.28;
constexpr double tile_merge = 0.932;
constexpr double tile_start = 1.79;
constexpr double tile_split_start = 0.838;
constexpr double tile_start_per_split = 0.192;
constexpr double tile_step_latency = 0.0824;
constexpr double tile_ring_latency = 0.139;
constexpr double tile_latency_per_area = 0.345;
constexpr double tile_decoding = 1.3;

// Persistent blocks.
constexpr double persistent_start = 1.66;
constexpr double persistent_step_per_area = 0.275;
constexpr double persistent_step_per_line = 0.000465;
constexpr double persistent_crowded_line = 0.000885;
constexpr double persistent_turns = 1.2;
constexpr double persistent_gathering = 0.42;
constexpr double persistent_decoding = 0.49;
constexpr double persistent_end_per_area = 0.605;
constexpr double persistent_end_per_cost = 0.0428;
constexpr double persistent_end_alone = 1.64;

// Few rows with packed weights.
constexpr double few_start = 1.6;
constexpr double few_start_per_split = 0.221;
constexpr double few_block = 1.28;
constexpr double few_step_per_column = 0.00151;
constexpr double few_step_per_row = 0.000554;
constexpr double few_step_per_area = 2.39;
constexpr double few_step_latency = 0.205;

// Few columns, for each pass over 256 rows.
constexpr double narrow_start = 2.5;
constexpr double narrow_weights = 0.002;
constexpr double narrow_step = 0.2;
constexpr double narrow_step_per_column = 0.006;
constexpr double narrow_end_per_column = 0.01;
constexpr double narrow_end_per_cost = 0.0006;
constexpr double narrow_pass = 0.8;
constexpr double narrow_step_latency = 0.4;

// Attention. A score costs its widths and its exponential.
constexpr double attention_per_byte = 0.0017;
constexpr double attention_exponential = 0.595;
constexpr double attention_start = 2.72;
constexpr double attention_block_keys = 165;
constexpr double attention_alone = 0.981;
constexpr double attention_not_persistent = 0.108;
constexpr double attention_not_persistent_bytes = 2.96;
constexpr double attention_persistent_start = 2.31;
constexpr double attention_persistent_keys = 251;
constexpr double attention_three_consumers = 0.811;
constexpr double attention_masked_keys = 103;

}  // namespace ferrule::cuda::fitted
