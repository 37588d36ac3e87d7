//! The built-in families. Each is one file, and one line of the list below.

mod family;

pub(crate) use self::family::{Built, Family, Gguf};
use crate::decoder::Decoder;
use crate::layers::recipe::Recipe;
use crate::layers::{DenseBlock, Mlp};

macro_rules! families {
    ($($(#[$doc:meta])+ $variant:ident = $module:ident,)+) => {
        $(mod $module;)+

        /// A family of models.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Architecture {
            $($(#[$doc])+ $variant,)+
            /// One of your own, from [`LoadOptions::architecture`](crate::LoadOptions::architecture).
            Custom = 255,
        }

        impl Architecture {
            /// The `model_type` in `config.json`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $module::FAMILY.model_types[0],)+
                    Self::Custom => "custom",
                }
            }
        }

        pub(crate) const FAMILIES: &[(Architecture, Family)] =
            &[$((Architecture::$variant, $module::FAMILY)),+];
    };
}

// A new family goes last, since a program may have cast these to numbers.
families! {
    /** Llama 2 and 3, SmolLM and SmolLM2. */ Llama = llama,
    /** Mistral, with or without a sliding window. */ Mistral = mistral,
    /** Qwen2 and Qwen2.5. */ Qwen2 = qwen2,
    /** The dense Qwen3 models. */ Qwen3 = qwen3,
    /** Gemma 3, for text. */ Gemma3 = gemma3,
    /** The Qwen3 models with experts. */ Qwen3Moe = qwen3_moe,
    /** gpt-oss. */ GptOss = gpt_oss,
    /** DeepSeek-V3 and R1. */ DeepseekV3 = deepseek_v3,
    /** GLM-4.7-Flash. */ Glm4MoeLite = glm4_moe_lite,
    /** Mixtral. */ Mixtral = mixtral,
    /** SmolLM3. */ SmolLm3 = smollm3,
    /** Ministral 3 and Devstral 2, for text. */ Ministral3 = ministral3,
    /** Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini. */ Phi3 = phi3,
    /** The dense Qwen3.5 models, for text. */ Qwen3_5 = qwen3_5,
    /** The Qwen3.5 models with experts, for text. */ Qwen3_5Moe = qwen3_5_moe,
    /** Nemotron-H, Nemotron Nano 2 and Nemotron 3. */ NemotronH = nemotron_h,
    /** The dense LFM2 and LFM2.5 models, for text. */ Lfm2 = lfm2,
    /** Gemma 2. */ Gemma2 = gemma2,
    /** Gemma 4, for text. */ Gemma4 = gemma4,
}

impl std::fmt::Display for Architecture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// The family that has this `model_type`.
pub(crate) fn find(model_type: &str) -> Option<&'static (Architecture, Family)> {
    FAMILIES.iter().find(|(_, family)| family.model_types.contains(&model_type))
}

/// The decoder as the fused kernels take it, if its family's blocks have a recipe.
pub(crate) fn recipe(decoder: &dyn Decoder) -> Option<Recipe<'_>> {
    let kinds = [
        Recipe::of::<DenseBlock>,
        Recipe::of::<mixtral::MixtralBlock>,
        Recipe::of::<qwen3_moe::MoeBlock>,
        Recipe::of::<qwen3_5::HybridBlock<Mlp>>,
        Recipe::of::<qwen3_5::HybridBlock<qwen3_5_moe::SharedMixture>>,
    ];
    kinds.into_iter().find_map(|of| of(decoder))
}
