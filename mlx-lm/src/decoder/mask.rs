//! Which keys each query may attend to.

use mlx_rs::prelude::*;

use crate::cache::first_visible;

/// The mask of one pass, shared by the layers that have the same window.
pub(crate) enum Visibility {
    All,
    Causal,
    Explicit(Array),
}

impl Visibility {
    /// For `count` queries from position `offset`, and the keys that the cache returns for them.
    pub fn new(
        offset: i32,
        count: i32,
        window: Option<i32>,
        padding: Option<&Array>,
    ) -> Result<Self> {
        let (first, end) = (first_visible(offset, window), offset + count);
        let binding_window = window.filter(|&window| end - first > window);
        if binding_window.is_none() && padding.is_none() {
            return Ok(if count == 1 { Self::All } else { Self::Causal });
        }
        let keys = ops::arange(first, end, 1, Dtype::Int32)?;
        let queries = ops::arange(offset, end, 1, Dtype::Int32)?.expand_dims(1)?;
        let mut visible = keys.less_equal(&queries)?;
        if let Some(window) = binding_window {
            visible = (visible & keys.greater(&queries - window))?;
        }
        if let Some(padding) = padding {
            // Padding sees itself, since a query that sees nothing gives NaN.
            visible = (visible & keys.greater_equal(padding.minimum(&queries)))?;
        }
        Ok(Self::Explicit(visible))
    }

    pub fn as_mask(&self) -> Mask<'_> {
        match self {
            Self::All => Mask::None,
            Self::Causal => Mask::Causal,
            Self::Explicit(visible) => Mask::Array(visible),
        }
    }
}
