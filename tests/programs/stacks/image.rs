//! The model's array: three axes of `f64`, row-major.

pub type Index = [usize; 3];

#[derive(Clone)]
pub struct Image {
    pub shape: Index,
    pub values: Vec<f64>,
}

impl Image {
    pub fn from_fn(shape: Index, mut value: impl FnMut(Index) -> f64) -> Self {
        let [_, width, depth] = shape;
        let index = |at| [at / (width * depth), at / depth % width, at % depth];
        Self { shape, values: (0..shape.iter().product()).map(|at| value(index(at))).collect() }
    }

    pub fn at(&self, [row, column, channel]: Index) -> f64 {
        self.values[(row * self.shape[1] + column) * self.shape[2] + channel]
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape, values: self.values.iter().copied().map(function).collect() }
    }

    /// The elements along `axis` that pass through `index`.
    pub fn lane(&self, index: Index, axis: usize) -> Vec<f64> {
        (0..self.shape[axis]).map(|position| self.at(with(index, axis, position))).collect()
    }
}

pub fn with(mut index: Index, axis: usize, position: usize) -> Index {
    index[axis] = position;
    index
}

/// The value at the place where `ranks` is largest.
pub fn at_largest(pairs: impl Iterator<Item = (f64, f64)>) -> f64 {
    pairs.max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(f64::NAN, |(value, _)| value)
}
