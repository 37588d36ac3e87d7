//! Rotary position settings, and the frequencies that they stand for.

use std::f64::consts::TAU;

use mlx_rs::nn::{Rope, RopeOptions};
use mlx_rs::{Array, Result};
use serde_json::Value;

use super::{Config, MAX_HEADS};
use crate::device::to_device;
use crate::error::ensure;
use crate::fields::{Fields, missing};
use crate::files::Object;

/// The keys that any family may have.
const KNOWN_KEYS: &[&str] = &[
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    // Neither transformers nor mlx-lm reads this one.
    "attn_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "finetuned",
];

/// The rotary position embedding that a model's settings ask for, with its scaling.
///
/// ```
/// # let config = mlx_lm::Config::from_json(
/// #     r#"{"model_type": "llama", "vocab_size": 1000, "hidden_size": 64,
/// #         "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
/// #         "rope_scaling": {"rope_type": "yarn", "factor": 4}}"#,
/// # )?;
/// let rope = mlx_lm::RopeConfig::new(&config, 16)?;
/// assert_eq!(rope.layer(false)?.dims(), 16);
/// assert!(rope.magnitude() > 1.0);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    pub(crate) base: f64,
    /// For each pair of features that turns, the positions in which it turns by one radian.
    pub(crate) periods: Vec<f64>,
    /// Whether `periods` is anything but the powers of `base`.
    is_scaled: bool,
    pub(crate) magnitude: f64,
    /// The context that the scaling provides, where a file may state only the original one.
    pub(crate) extended_context: Option<f64>,
    /// LongRoPE's other rotation, for a text of more than this many tokens.
    pub(crate) long: Option<(i32, Box<Self>)>,
    /// All the settings, under the keys of transformers 5.
    pub(crate) settings: Object,
}

impl RopeConfig {
    /// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`, for heads of
    /// `head_dim` features.
    ///
    /// It knows `partial_rotary_factor`, and the types `linear`, `llama3`, `yarn` and
    /// `proportional`. Any other type or key is an error.
    pub fn new(config: &Config, head_dim: i32) -> Result<Self> {
        let implements = ["partial_rotary_factor", "proportional", "mscale", "mscale_all_dim"];
        Self::read(config, "full_attention", head_dim, &implements)
    }

    /// The layer. It pairs neighbouring features if `traditional`, and else those half a head apart.
    pub fn layer(&self, traditional: bool) -> Result<Rope> {
        let mut options = RopeOptions::new().base(self.base as f32).traditional(traditional);
        if self.is_scaled {
            let periods: Vec<f32> = self.periods.iter().map(|&period| period as f32).collect();
            options = options.freqs(to_device(Array::from_slice(&periods, periods.len())?)?);
        }
        Rope::new(self.dims(), options)
    }

    /// What the rotated features of each query and key must also be multiplied by, which the
    /// [`layer`](Self::layer) does not do. If all features turn, multiply attention's scale by its
    /// square instead.
    pub fn magnitude(&self) -> f64 {
        self.magnitude
    }

    /// How many of a head's features, from the first, the layer takes.
    pub(crate) fn dims(&self) -> i32 {
        2 * self.periods.len() as i32
    }

    /// The settings as transformers 4's `rope_scaling`.
    pub(crate) fn scaling(&self) -> Option<Object> {
        let mut settings = self.settings.clone();
        settings.remove("rope_theta");
        self.is_scaled.then_some(settings)
    }

    /// The RoPE of the layers of one type. See [`parse`](Self::parse) for `implements`.
    pub(crate) fn read(
        config: &Config,
        layer_type: &str,
        head_dim: i32,
        implements: &[&str],
    ) -> Result<Self> {
        let fields = config.fields();
        let base = fields.positive("rope_theta")?.unwrap_or(1e4);
        let overlays = [Self::parameters(fields, layer_type)?, fields.object("rope_scaling")?];
        let mut rope = Self::parse(config, base, &overlays, head_dim, implements)?;
        if let Some(factors) = &config.rope_factors {
            let pairs = rope.periods.len();
            let fits = factors.len() == pairs && factors.iter().all(|f| f.is_normal() && *f > 0.0);
            ensure!(fits, InvalidFile, "rope_freqs.weight must hold {pairs} numbers above zero");
            rope.stretch(|pair, _| factors[pair].into());
        }
        Ok(rope)
    }

    /// `rope_parameters`, or its part for one type of layer if it has such parts.
    pub(crate) fn parameters<'a>(
        fields: Fields<'a>,
        layer_type: &str,
    ) -> Result<Option<Fields<'a>>> {
        let Some(all) = fields.object("rope_parameters")? else { return Ok(None) };
        // A model with only one type of layer has no part for the other.
        let is_by_type = all.0.values().any(Value::is_object);
        Ok(all.object(layer_type)?.or((!is_by_type).then_some(all)))
    }

    /// Each of `overlays` overrules `base` and those before it.
    ///
    /// `implements` lists what the family allows beyond the usual: `partial_rotary_factor`, the
    /// types `longrope` and `proportional`, and any further keys.
    pub(crate) fn parse(
        config: &Config,
        base: f64,
        overlays: &[Option<Fields>],
        head_dim: i32,
        implements: &[&str],
    ) -> Result<Self> {
        let settings = merge(base, overlays);
        Self::from_settings(config, &settings, head_dim, implements).map_err(|e| e.context("RoPE"))
    }

    fn from_settings(
        config: &Config,
        settings: &Object,
        head_dim: i32,
        implements: &[&str],
    ) -> Result<Self> {
        const PART: &str = "partial_rotary_factor";
        let (fields, outer) = (Fields(settings), config.fields());
        let rope_type = fields.text("rope_type")?.unwrap_or("default");
        let part = fields.positive(PART)?.or(outer.positive(PART)?).unwrap_or(1.0);
        if part > 1.0 || (part != 1.0 && !implements.contains(&PART)) {
            return Err(fields.unsupported(PART));
        }
        let turning = (f64::from(head_dim) * part) as i32;
        let dims = if rope_type == "proportional" { head_dim } else { turning };
        let fits = (2..=MAX_HEADS).contains(&dims) && dims % 2 == 0;
        ensure!(
            fits,
            InvalidFile,
            "it turns {dims} features, not an even number from 2 to {MAX_HEADS}"
        );

        let base = fields.positive("rope_theta")?.ok_or_else(|| missing("rope_theta"))?;
        let mut rope = Self {
            base,
            periods: (0..dims / 2)
                .map(|pair| base.powf(f64::from(2 * pair) / f64::from(dims)))
                .collect(),
            is_scaled: false,
            magnitude: 1.0,
            extended_context: None,
            long: None,
            settings: settings.clone(),
        };
        let required = |key| fields.positive(key)?.ok_or_else(|| missing(key));
        let context = f64::from(config.max_position_embeddings);
        let original = fields.positive("original_max_position_embeddings")?.unwrap_or(context);
        match rope_type {
            "default" if fields.get("factor").is_some() => return Err(missing("rope_type")),
            "default" => {}
            "linear" => rope.stretch(required("factor").map(|factor| move |_, _| factor)?),
            "llama3" => {
                let bands = (required("low_freq_factor")?, required("high_freq_factor")?);
                rope.apply_llama3(required("factor")?, original, bands)?;
            }
            "yarn" => rope.apply_yarn(required("factor")?, original, fields)?,
            "proportional" if implements.contains(&rope_type) => {
                let factor = fields.positive("factor")?.unwrap_or(1.0);
                let pairs = turning as usize / 2;
                rope.stretch(|pair, _| if pair < pairs { factor } else { f64::INFINITY });
            }
            "longrope" if implements.contains(&rope_type) => {
                let stated = outer.positive("original_max_position_embeddings")?;
                rope.apply_longrope(context, stated.unwrap_or(original), fields)?;
            }
            _ => return Err(fields.unsupported("rope_type")),
        }
        let is_known = |key: &str| KNOWN_KEYS.contains(&key) || implements.contains(&key);
        match settings.keys().find(|key| !is_known(key)) {
            Some(key) => Err(fields.unsupported(key)),
            None => Ok(rope),
        }
    }

    /// Multiplies each period by `factor(pair, period)`.
    fn stretch(&mut self, factor: impl Fn(usize, f64) -> f64) {
        self.is_scaled = true;
        for (pair, period) in self.periods.iter_mut().enumerate() {
            *period *= factor(pair, *period);
        }
    }

    /// Slows the pairs that make fewer than `low` turns in the original context, and leaves those
    /// that make more than `high`.
    fn apply_llama3(&mut self, factor: f64, original: f64, (low, high): (f64, f64)) -> Result<()> {
        ensure!(low <= high, InvalidFile, "\"low_freq_factor\" is above \"high_freq_factor\"");
        self.stretch(|_, period| blend(factor, ramp(original / (TAU * period), low, high)));
        Ok(())
    }

    /// Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models".
    fn apply_yarn(&mut self, factor: f64, original: f64, fields: Fields) -> Result<()> {
        ensure!(self.base > 1.0, InvalidFile, "\"rope_theta\" must be above 1 for YaRN");
        let pairs = self.periods.len() as f64;
        let pair_that_makes = |turns: f64| pairs * (original / (TAU * turns)).log(self.base);
        let mut first = pair_that_makes(fields.positive("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_that_makes(fields.positive("beta_slow")?.unwrap_or(1.0));
        if fields.flag("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        self.stretch(|pair, _| blend(factor, 1.0 - ramp(pair as f64, first, last)));
        let gain = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let number = |key| fields.get(key).and_then(Value::as_f64).filter(|&mscale| mscale > 0.0);
        let suggested = match (number("mscale"), number("mscale_all_dim")) {
            (Some(rotated), Some(all)) => gain(rotated) / gain(all),
            _ => gain(1.0),
        };
        self.magnitude = fields.positive("attention_factor")?.unwrap_or(suggested);
        self.extended_context = Some(factor * original);
        Ok(())
    }

    /// Ding et al., "LongRoPE: Extending LLM Context Window Beyond 2 Million Tokens".
    fn apply_longrope(&mut self, context: f64, original: f64, fields: Fields) -> Result<()> {
        ensure!(
            original > 1.0,
            InvalidFile,
            "\"original_max_position_embeddings\" must be above 1"
        );
        let factor = fields.positive("factor")?.unwrap_or(context / original);
        let suggested = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
        self.magnitude = fields.positive("attention_factor")?.unwrap_or(suggested);
        let mut long = self.clone();
        for (rope, key) in [(&mut *self, "short_factor"), (&mut long, "long_factor")] {
            let factors = fields.positives(key)?.ok_or_else(|| missing(key))?;
            let pairs = rope.periods.len();
            ensure!(factors.len() == pairs, InvalidFile, "\"{key}\" must hold {pairs} numbers");
            rope.stretch(|pair, _| factors[pair]);
        }
        self.long = Some((original as i32, Box::new(long)));
        Ok(())
    }
}

fn merge(base: f64, overlays: &[Option<Fields>]) -> Object {
    let mut settings = Object::from_iter([("rope_theta".to_owned(), Value::from(base))]);
    for overlay in overlays.iter().flatten() {
        let given = overlay.0.iter().filter(|(_, value)| !value.is_null());
        settings.extend(given.map(|(key, value)| (key.clone(), value.clone())));
        if let (Some(older), None) = (settings.remove("type"), overlay.get("rope_type")) {
            settings.insert("rope_type".into(), older);
        }
    }
    settings
}

/// Rises from 0 at `start` to 1 at `end`.
fn ramp(x: f64, start: f64, end: f64) -> f64 {
    let width = if start == end { 1e-3 } else { end - start };
    ((x - start) / width).clamp(0.0, 1.0)
}

/// The stretch of a frequency that is `kept` parts itself, and the rest slowed by `factor`.
fn blend(factor: f64, kept: f64) -> f64 {
    (kept + (1.0 - kept) / factor).recip()
}
