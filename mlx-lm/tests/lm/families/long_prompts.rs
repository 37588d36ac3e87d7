//! What a long prompt costs a model with recurrent layers.

use mlx_lm::Model;
use mlx_rs::memory;
use mlx_rs::prelude::*;
use mlx_rs::transforms::graph_to_text;

use super::checks::model;
use crate::fixtures::exactly;
use crate::support::{has_patches, isolated};

const PREFILL_CHUNK: usize = 500;

/// After generation has read `count` tokens, `chunk` at a time: the most memory that it took, the
/// size of its cache, and the nodes in the graph of `PREFILL_CHUNK` more tokens.
fn costs(model: &Model, count: u32, chunk: usize) -> Result<[usize; 3]> {
    let prompt: Vec<_> = (0..count).map(|index| index * 7 % 384).collect();
    let (mut cache, before) = (model.new_cache(), memory::active()?);
    memory::reset_peak()?;
    let options = exactly(1).prefill_chunk(chunk);
    model.generate_cached(&prompt, &mut cache, options)?.collect::<Result<Vec<_>>>()?;
    let (peak, held) = (memory::peak()? - before, cache.nbytes());
    let more = Array::from_slice(&prompt[..PREFILL_CHUNK], [1, PREFILL_CHUNK])?;
    let logits = model.forward(&more, Some(&mut cache))?;
    Ok([peak, held, graph_to_text(&logits, &[])?.lines().count()])
}

#[test]
fn the_graph_and_the_peak_of_memory_stay_bounded() {
    if !has_patches("holds all of attention's scores on the CPU") {
        return;
    }
    isolated(|| {
        // On a GPU, attention may hold all of its scores, which grow with the text.
        Device::cpu().set_default();
        for name in ["qwen3_5", "qwen3_5_moe", "nemotron_h", "lfm2"] {
            let model = model(name);
            let [short_peak, _, short_nodes] = costs(&model, 500, PREFILL_CHUNK)?;
            let [peak, held, nodes] = costs(&model, 5000, PREFILL_CHUNK)?;
            let [at_once, ..] = costs(&model, 5000, 5000)?;
            // Only the keys and values grow, and they are copied as they do.
            let most = short_peak * 3 / 2 + 3 * held;
            assert!(peak < most, "{name}: {short_peak} and {peak} bytes, {held} in the cache");
            assert!(at_once > most, "{name}: {most} bytes would hold the whole prompt");
            // A recurrence by single positions would take ten or more nodes for each.
            let is_bounded = nodes < short_nodes * 11 / 10 && nodes < 8 * PREFILL_CHUNK;
            assert!(is_bounded, "{name}: {short_nodes} and {nodes} nodes");
        }
        Ok(())
    });
}
