//! The checks that every family passes, on the tiny models of `scripts/fixtures/families`.

mod checks;
mod edits;

mod deepseek_v3;
mod gemma2;
mod gemma4;
mod glm4_moe_lite;
mod gpt_oss;
mod lfm2;
mod long_prompts;
mod ministral3;
mod mixtral;
mod nemotron_h;
mod phi3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod smollm3;

/// Makes a test of each check for the model `$name`, which is also stored with each `$suffix`.
macro_rules! family_tests {
    ($name:literal $(, $suffix:literal)*) => {
        #[test]
        fn each_stored_form_matches_pytorch() -> mlx_rs::Result<()> {
            [$name $(, concat!($name, "-", $suffix))*].into_iter().try_for_each(|folder| {
                $crate::families::checks::matches_pytorch(folder, $name)
            })
        }

        $crate::families::family_tests!(@each $name:
            a_cache_changes_nothing,
            a_padded_batch_matches_each_row_alone,
            scheduled_requests_match_pytorch,
            a_cache_rolls_back_to_a_shared_prefix,
            half_precision_is_kept_and_is_close,
            a_quantized_folder_is_close,
            adapters_learn_and_load
        );
    };
    (@each $name:literal: $($check:ident),+) => {$(
        #[test]
        fn $check() -> mlx_rs::Result<()> {
            $crate::families::checks::$check($name)
        }
    )+};
}

use family_tests;
