//! A RoPE that may turn more slowly at every position of a text that is long.

use mlx_rs::nn::Rope;
use mlx_rs::prelude::*;

use crate::config::RopeConfig;
use crate::decoder::Pass;

#[derive(Clone, Debug, Tree)]
pub(crate) struct LongRope {
    short: Rope,
    long: Option<Long>,
    /// What the features that turn are multiplied by, in both queries and keys.
    magnitude: f64,
}

/// The rotation for a text of more than `threshold` tokens.
#[derive(Clone, Debug, Tree)]
struct Long {
    threshold: i32,
    rope: Rope,
}

impl LongRope {
    pub fn new(config: &RopeConfig, traditional: bool) -> Result<Self> {
        let long = config.long.as_ref().map(|(threshold, long)| {
            long.layer(traditional).map(|rope| Long { threshold: *threshold, rope })
        });
        let (short, long) = (config.layer(traditional)?, long.transpose()?);
        Ok(Self { short, long, magnitude: config.magnitude })
    }

    pub fn threshold(&self) -> Option<i32> {
        self.long.as_ref().map(|long| long.threshold)
    }

    /// What attention must multiply its scores by, in place of the magnitude.
    pub fn score_gain(&self) -> f64 {
        self.magnitude.powi(2)
    }

    /// Rotates `[rows, heads, count, head_dim]`, each row as the length of its own text calls for.
    pub fn keys(&self, x: &Array, pass: &Pass<'_>) -> Result<Array> {
        let Some(Long { threshold, rope }) = &self.long else { return pass.rotate(&self.short, x) };
        let is_long: Vec<_> = pass.lengths().iter().map(|length| length > threshold).collect();
        match (is_long.contains(&false), is_long.contains(&true)) {
            (_, false) => pass.rotate(&self.short, x),
            (false, true) => pass.rotate(rope, x),
            (true, true) => {
                let is_long = Array::from_slice(&is_long, [is_long.len(), 1, 1, 1])?;
                ops::select(&is_long, &pass.rotate(rope, x)?, &pass.rotate(&self.short, x)?)
            }
        }
    }

    /// As [`keys`](Self::keys), but it takes the score's gain back from features that do not turn.
    pub fn queries(&self, x: &Array, pass: &Pass<'_>) -> Result<Array> {
        let (rotated, dims) = (self.keys(x, pass)?, self.short.dims());
        if self.magnitude == 1.0 || dims == x.dim(-1)? {
            return Ok(rotated);
        }
        let mut gains = vec![self.score_gain().recip() as f32; x.dim(-1)? as usize];
        gains[..dims as usize].fill(1.0);
        rotated * Array::from_slice(&gains, gains.len())?.astype(x.dtype())
    }
}
