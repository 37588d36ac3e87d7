//! The auto traits that each public type has in the first release, and so must keep.

use std::panic::{RefUnwindSafe, UnwindSafe};

use mlx_lm::*;

use crate::support::assert_traits;

assert_traits! { [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe]
    Architecture, Cache, Chat, Config, Download, FinishReason, GenerateOptions, Message, Model,
    Perplexity, Quantized, Role, Source, Summary, TemplateOptions, Tokenizer, Verification,
    lora::Dataset, lora::TrainOptions,
}

assert_traits! { [Send + Sync + Unpin + RefUnwindSafe]
    Batch, BatchText, Reply, Text, Tokens,
}

assert_traits! { [Send + Sync + Unpin]
    Constraint, Request, Scheduler, SchedulerOptions, Update,
    lora::Training,
}

assert_traits! { [Unpin]
    LoadOptions, PerplexityOptions,
}
