//! The shortcuts that a GPU takes, run on the CPU against each layer's own operations.

use mlx_rs::compare::CompareOptions;
use mlx_rs::nn::lora;
use mlx_rs::prelude::*;
use mlx_rs::transforms::graph_to_dot;
use mlx_rs::{assert_close, cpu, tree};

use crate::{LoadOptions, Model, Source};

/// One of the tiny recorded models, in `f32`.
pub(crate) fn recorded(name: &str) -> Result<(Model, Source)> {
    let source = Source::open(format!("{}/../tests/data/lm/{name}", env!("CARGO_MANIFEST_DIR")))?;
    Ok((Model::load(&source, LoadOptions::new().dtype(Dtype::Float32))?, source))
}

fn joined(name: &str) -> Result<Model> {
    let (mut model, _) = recorded(name)?;
    model.join_projections().map(|()| model)
}

fn text(rows: i32) -> Result<Array> {
    let ids: Vec<_> = (0..rows * 14).map(|place| place * 37 % 301).collect();
    Array::from_slice(&ids, [rows, 14])
}

/// Reads a text in pieces of several sizes, and compares with `plain` reading all of it at once.
fn generates_as(model: &Model, plain: &Model) -> Result<()> {
    for text in [text(1)?, text(3)?] {
        let (expected, mut cache) = (plain.forward(&text, None)?, model.new_cache());
        for piece in [0..9, 9..10, 10..12, 12..13, 13..14] {
            let actual = model.next_logits(&text.get((.., piece.clone()))?, &mut cache)?;
            let expected = expected.get((.., piece.end - 1))?;
            assert_close!(actual, expected, CompareOptions::new().max_relative_l2(1e-4));
        }
    }
    Ok(())
}

/// The names of the operations that would compute `array`.
fn nodes(array: &Array) -> Result<Vec<String>> {
    let dot = graph_to_dot(array, &[])?;
    let names = dot.split("label =\"").skip(1).filter_map(|rest| rest.split('"').next());
    Ok(names.map(str::to_owned).collect())
}

#[test]
fn joined_models_give_the_logits_of_plain_ones() -> Result<()> {
    // Biases, norms of heads, windows, mixed quantization, further norms, capped scores, no RoPE, and
    // the other blocks that have this attention.
    let names = "llama3 qwen2 qwen3 mistral llama3-mixed gemma3 families/gemma2 families/smollm3 \
                 families/qwen3_moe families/mixtral families/qwen3_5 families/gpt_oss families/lfm2 \
                 families/nemotron_h families/ministral3";
    Device::cpu().scope(|| {
        names.split(' ').try_for_each(|name| generates_as(&joined(name)?, &recorded(name)?.0))
    })
}

#[test]
fn a_replaced_weight_is_used() -> Result<()> {
    Device::cpu().scope(|| {
        for layer in ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"] {
            let (mut model, mut plain) = (joined("llama3")?, recorded("llama3")?.0);
            for model in [&mut model, &mut plain] {
                tree::for_each_mut(model, |mut leaf| {
                    if leaf.path().contains(layer) {
                        leaf.set((leaf.array() * -2)?);
                    }
                    Ok(())
                })?;
            }
            generates_as(&model, &plain)?;
        }
        Ok(())
    })
}

#[test]
fn an_adapter_is_used() -> Result<()> {
    Device::cpu().scope(|| {
        let mut model = joined("llama3")?;
        lora::attach(
            &mut model,
            |path| path.ends_with("k_proj") || path.ends_with("down_proj"),
            (),
        )?;
        tree::for_each_mut(&mut model, |mut leaf| {
            if leaf.path().ends_with("lora_b") {
                leaf.set((leaf.array() + 0.05)?);
            }
            Ok(())
        })?;
        generates_as(&model, &model)
    })
}

#[test]
fn forward_takes_no_shortcuts() -> Result<()> {
    Device::cpu().scope(|| {
        let graph = |model: &Model| nodes(&model.forward(&text(2)?, None)?);
        assert_eq!(graph(&joined("llama3")?)?, graph(&recorded("llama3")?.0)?);
        Ok(())
    })
}

/// The operations of one step of decoding.
fn step_of(model: &Model) -> Result<Vec<String>> {
    let mut cache = model.new_cache();
    eval((&model.next_logits(&text(1)?, &mut cache)?, &cache.arrays()))?;
    nodes(&model.next_logits(&Array::from_slice(&[7u32], [1, 1])?, &mut cache)?)
}

#[test]
fn a_block_decodes_in_few_nodes() -> Result<()> {
    const BLOCKS: usize = 2;
    let count = |nodes: &[String], name| nodes.iter().filter(|it| it.starts_with(name)).count();
    let products = |nodes: &[String]| count(nodes, "Matmul") + count(nodes, "AddMM");
    Device::cpu().scope(|| {
        let (short, plain) = (step_of(&joined("llama3")?)?, step_of(&recorded("llama3")?.0)?);
        assert_eq!(products(&short) + 3 * BLOCKS, products(&plain), "{short:?}");
        // MLX's own CPU kernels have no single node for a norm, RoPE, attention or a chain.
        if cpu::kernels() != cpu::Kernels::Stock {
            let counts = ["RoPE", "Compiled", "Transpose"].map(|name| count(&short, name));
            assert_eq!(counts, [BLOCKS, BLOCKS, 1], "{short:?}");
            assert!(short.len() <= 19 * BLOCKS + 12, "{short:?}");
        }
        Ok(())
    })
}
