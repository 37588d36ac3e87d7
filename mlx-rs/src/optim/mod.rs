//! Optimizers, learning-rate schedules, gradient clipping, and saving a run to resume it.
//!
//! Every optimizer is an [`Optimizer`] over a [`Rule`], and is a [`Tree`](trait@crate::Tree), so it
//! can be evaluated, compiled and saved together with its model.
//!
//! ```
//! use mlx_rs::nn::{self, Linear, losses::mse_loss};
//! use mlx_rs::optim::{Sgd, SgdOptions};
//! use mlx_rs::prelude::*;
//!
//! let x = Array::from_slice(&[-1.0f32, 0.0, 1.0], [3, 1])?;
//! let y = (&x * 2.0)?;
//! let mut model = Linear::new(1, 1, ())?;
//! let mut optimizer = Sgd::new(&model, 0.2, SgdOptions::new().momentum(0.5))?;
//! for _ in 0..40 {
//!     let (_, grads) = nn::value_and_grad(&mut model, |m| mse_loss(&m.forward(&x)?, &y)?.mean(..))?;
//!     optimizer.update(&mut model, &grads)?;
//!     eval((&model, &optimizer))?;
//! }
//! assert!((model.weight().to_dense()?.item::<f32>()? - 2.0).abs() < 1e-3);
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod adafactor;
mod adam;
mod clip;
mod descent;
mod frozen;
mod multi;
mod muon;
mod optimizer;
mod resume;
mod rule;
mod schedule;

pub use adafactor::{Adafactor, AdafactorOptions};
pub use adam::{Adam, AdamOptions, AdamW, AdamWOptions, Adamax, AdamaxOptions, Lion, LionOptions};
pub use clip::clip_grad_norm;
pub use descent::{
    AdaDelta, AdaDeltaOptions, Adagrad, AdagradOptions, RmsProp, RmsPropOptions, Sgd, SgdOptions,
};
pub use multi::MultiOptimizer;
pub use muon::{Muon, MuonOptions};
pub use optimizer::Optimizer;
pub use resume::{load_state, save_state, save_state_without_frozen};
pub use rule::{Rule, Slots, Step};
pub use schedule::{
    Schedule, cosine_decay, exponential_decay, join_schedules, linear_schedule, step_decay,
};
