//! Sampling, against the distributions that transformers' processors give.

use mlx_lm::GenerateOptions;

use crate::fixtures::{exactly, generate, ids, json, model, prompt, reference_tokens};
use crate::support::assert_error;

/// `draw` returns `draws` first tokens of the model `llama3`, for a prompt and options.
pub fn assert_follows_the_recorded_distributions(
    draws: usize,
    mut draw: impl FnMut(&[u32], &GenerateOptions, usize) -> Vec<u32>,
) {
    let recorded = json("sampling.json");
    for case in recorded["cases"].as_array().unwrap() {
        let number = |key: &str| case[key].as_f64().into_iter();
        let mut options = number("temperature").fold(exactly(1), GenerateOptions::temperature);
        options = number("top_k").fold(options, |options, k| options.top_k(k as usize));
        options = number("top_p").fold(options, GenerateOptions::top_p);
        options = number("min_p").fold(options, GenerateOptions::min_p);
        options = number("repetition_penalty").fold(options, GenerateOptions::repetition_penalty);

        let mut counts = [0.0; 384];
        for token in draw(&ids(&recorded["prompt"]), &options, draws) {
            counts[token as usize] += 1.0;
        }
        for (token, count) in counts.into_iter().enumerate() {
            let mean = case["chances"][token].as_f64().unwrap() * draws as f64;
            let allowed = if mean == 0.0 { 0.0 } else { 3.0 + 4.5 * mean.sqrt() };
            assert!(
                (count - mean).abs() <= allowed,
                "token {token}: {count} for {mean}, {options:?}"
            );
        }
    }
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let model = model("llama3");
    assert_follows_the_recorded_distributions(3000, |prompt, options, count| {
        let step = |seed| {
            let batch = model.generate_batch(&[prompt; 100], options.clone().seed(seed));
            batch.unwrap().next().unwrap().unwrap()
        };
        (0..count as u64 / 100).flat_map(step).flatten().collect()
    });
}

#[test]
fn the_repetition_penalty_covers_the_prompt_and_the_output() {
    let tokens = generate(&model("llama3"), &prompt(), exactly(40).repetition_penalty(1.8));
    assert_eq!(tokens, ids(&json("sampling.json")["penalized"]));
}

#[test]
fn the_strictest_settings_are_greedy() {
    let (model, expected) = (model("llama3"), reference_tokens("llama3", "greedy_tokens"));
    let hot = || exactly(24).temperature(5.0);
    let cold = |temperature| exactly(24).temperature(temperature).top_k(usize::MAX);
    for options in [hot().top_k(1), hot().top_p(0.0), hot().min_p(1.0), cold(1e-5), cold(1e-300)] {
        assert_eq!(generate(&model, &prompt(), options.clone()), expected, "{options:?}");
    }
}

#[test]
fn a_seed_repeats_and_no_seed_does_not() {
    let (model, options) = (model("llama3"), exactly(16).temperature(1.0));
    let draw = |options: &GenerateOptions| generate(&model, &prompt(), options.clone());
    let seeded = options.clone().seed(7);
    assert_eq!(draw(&seeded), draw(&seeded));
    assert_ne!(draw(&seeded), draw(&options.clone().seed(8)));
    assert_ne!(draw(&options), draw(&options));
}

#[test]
fn an_option_out_of_range_is_named() {
    let (model, new) = (model("llama3"), GenerateOptions::new);
    for (options, name) in [
        (new().temperature(-1.0), "temperature is -1"),
        (new().temperature(f64::NAN), "temperature is NaN"),
        (new().top_k(0), "top-k"),
        (new().top_p(1.5), "top-p is 1.5"),
        (new().min_p(-0.1), "min-p is -0.1"),
        (new().repetition_penalty(0.0), "repetition penalty is 0"),
        (new().prefill_chunk(0), "prefill chunk"),
        (new().stop(""), "stop string is empty"),
    ] {
        assert_error(model.generate(&[1], options), &[name]);
    }
}
