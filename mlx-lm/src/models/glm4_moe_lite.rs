//! GLM-4.7-Flash, which is DeepSeek-V3 with other sizes.

use super::{Family, deepseek_v3};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 202752, "intermediate_size": 10240, "num_attention_heads": 20,
    "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
    "v_head_dim": 256, "rope_interleave": true, "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1,
    "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
    "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5
}"#;

pub(super) const FAMILY: Family = Family::new(&["glm4_moe_lite"], DEFAULTS, deepseek_v3::build);
