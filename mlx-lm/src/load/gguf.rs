//! How a GGUF file's tensors differ from a Hugging Face checkpoint's.

use mlx_rs::io::{Checkpoint, TensorInfo};
use mlx_rs::prelude::*;

use crate::models::Gguf;

pub(super) const EMBEDDING: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";
pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";

/// The decoder's name for a tensor. An unknown one keeps its own, for the error that lists it.
///
/// `own` has the names of a block's layers that are particular to the family.
pub(super) fn decoder_name(name: &str, own: &[(&str, &'static str)]) -> String {
    let layer_name = |layer| {
        let found = own.iter().find(|(stored, _)| *stored == layer);
        found.map(|(_, ours)| *ours).or_else(|| usual_layer_name(layer))
    };
    match name.split('.').collect::<Vec<_>>()[..] {
        ["token_embd", part] => format!("model.embed_tokens.{part}"),
        ["output_norm", part] => format!("model.norm.{part}"),
        ["output", part] => format!("lm_head.{part}"),
        ["blk", index, layer, part] => match layer_name(layer) {
            Some(layer) => format!("model.layers.{index}.{layer}.{part}"),
            None => name.to_owned(),
        },
        _ => name.to_owned(),
    }
}

fn usual_layer_name(name: &str) -> Option<&'static str> {
    Some(match name {
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_output" => "self_attn.o_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "ffn_norm" => "post_attention_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "ffn_gate_inp" => "mlp.gate",
        "ffn_gate_exps" => "mlp.switch_mlp.gate_proj",
        "ffn_up_exps" => "mlp.switch_mlp.up_proj",
        "ffn_down_exps" => "mlp.switch_mlp.down_proj",
        _ => return None,
    })
}

/// The type of the dense matrices, or else `f16`, in which blocks store their scales. A family
/// that would overflow `f16` gets `bf16`.
pub(super) fn dtype(file: &Checkpoint, family: Option<&Gguf>) -> Dtype {
    let matrices = || file.tensors().iter().filter(|tensor| tensor.shape().len() == 2);
    let stored_as = |name| move |tensor: &TensorInfo| tensor.stored_type() == name;
    if matrices().all(stored_as("F32")) {
        Dtype::Float32
    } else if matrices().any(stored_as("BF16")) || family.is_some_and(|own| own.overflows_f16) {
        Dtype::Bfloat16
    } else {
        Dtype::Float16
    }
}
