//! The auto traits that each public type has in the first release, and so must keep.

use std::panic::{RefUnwindSafe, UnwindSafe};

use mlx_rs::*;

use crate::support::assert_traits;

assert_traits! { [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe]
    Array, Device, DeviceKind, Dtype, ErrorKind, Event, Property, Stream,
    audio::MelOptions, audio::MelScale,
    backend::Source,
    compare::Activations, compare::Cause, compare::Comparison, compare::DifferenceMap,
    compare::Metrics, compare::Report, compare::Tolerance,
    cpu::Kernels,
    distributed::AverageOptions, distributed::Backend, distributed::Group, distributed::InitOptions,
    distributed::SplitOptions,
    fast::AttentionOptions, fast::CudaKernelOptions, fast::CustomKernel, fast::Launch, fast::Mask,
    fast::MetalKernelOptions, fast::Offset, fast::RopeOptions, fast::TemplateValue,
    fft::FftOptions, fft::FftnOptions, fft::FrequencyOptions, fft::Norm, fft::ShiftOptions,
    index::At, index::Ellipsis, index::Index, index::NewAxis, index::Slice,
    io::Checkpoint, io::Format, io::Metadata, io::OpenOptions, io::Packed, io::Progress,
    io::Statistics, io::TensorInfo, io::Value, io::Weights,
    linalg::CrossOptions, linalg::NormOptions, linalg::Order, linalg::Triangle,
    linalg::TriangleOptions,
    nn::Activation, nn::AllToShardedLinear, nn::AttentionOptions, nn::AvgPool<2>,
    nn::BatchNormOptions, nn::Bilinear, nn::Conv<2>, nn::ConvLayout, nn::ConvOptions,
    nn::ConvTranspose<2>, nn::ConvTransposeOptions, nn::Dropout, nn::Embedding, nn::Fan,
    nn::Gradients, nn::GroupNorm, nn::GroupNormOptions, nn::Gru, nn::Im2colOptions, nn::Init,
    nn::InstanceNorm, nn::InstanceNormOptions, nn::Interpolation, nn::KvCache, nn::LayerNorm,
    nn::LayerNormOptions, nn::Linear, nn::LinearOptions, nn::LoadOptions, nn::Lstm, nn::MaxPool<2>,
    nn::Mode, nn::MultiHeadAttention, nn::MultiHeadAttentionOptions, nn::ParameterCount,
    nn::PoolOptions, nn::Prelu, nn::QuantizedWeight, nn::RecurrentOptions, nn::RmsNorm,
    nn::RmsNormOptions, nn::Rnn, nn::RnnOptions, nn::Rope, nn::RopeOptions,
    nn::Sequential<Vec<nn::Linear>>, nn::ShardOptions, nn::ShardedToAllLinear,
    nn::SinusoidalOptions, nn::SinusoidalPositionalEncoding, nn::SwitchLinear, nn::Transformer,
    nn::TransformerDecoder, nn::TransformerDecoderLayer, nn::TransformerEncoder,
    nn::TransformerEncoderLayer, nn::TransformerOptions, nn::Unmatched, nn::Upsample,
    nn::UpsampleOptions, nn::Weight,
    nn::lora::FuseOptions, nn::lora::LoadOptions, nn::lora::LoraOptions,
    nn::losses::BinaryCrossEntropyOptions, nn::losses::CosineSimilarityOptions,
    nn::losses::CrossEntropyOptions, nn::losses::GaussianNllOptions, nn::losses::TripletOptions,
    ops::AddmmOptions, ops::BlockMaskedMmOptions, ops::CloseOptions, ops::ConvGeneralOptions,
    ops::ConvOptions, ops::ConvTransposeOptions, ops::DequantizeOptions, ops::DiagonalOptions,
    ops::EqualOptions, ops::EyeOptions, ops::GatherMmOptions, ops::GatherQmmOptions,
    ops::GatherQqmmOptions, ops::GridIndexing, ops::HadamardOptions, ops::KeepDims<i32>,
    ops::LinspaceOptions, ops::MeshgridOptions, ops::NanToNumOptions, ops::PadMode, ops::PerAxis,
    ops::QqmmOptions, ops::Quantization, ops::QuantizationMode, ops::QuantizeOptions,
    ops::QuantizedMatmulOptions, ops::ScanOptions, ops::ScatterMode, ops::Side, ops::TraceOptions,
    ops::VarOptions,
    optim::AdaDeltaOptions, optim::AdafactorOptions, optim::AdagradOptions, optim::AdamOptions,
    optim::AdamWOptions, optim::AdamaxOptions, optim::LionOptions, optim::MuonOptions,
    optim::RmsPropOptions, optim::SgdOptions, optim::Slots, optim::Step,
    random::BernoulliOptions, random::CategoricalOptions, random::LaplaceOptions,
    random::NormalOptions, random::Parameter, random::PermutationOptions, random::Population,
    random::RandomOptions,
    transforms::CompileMode, transforms::ExportOptions, transforms::ImportedFunction,
    transforms::VmapOptions,
    tree::Leaf,
}

assert_traits! { [Send + Sync + Unpin + RefUnwindSafe]
    tree::LeafMut,
}

assert_traits! { [Send + Sync + Unpin + UnwindSafe]
    nn::BatchNorm,
}

assert_traits! { [Send + Sync + Unpin]
    Error, Result<Array>, ops::PadOptions, optim::AdaDelta, optim::Adafactor, optim::Adagrad,
    optim::Adam, optim::AdamW, optim::Adamax, optim::Lion, optim::MultiOptimizer, optim::Muon,
    optim::Optimizer<Box<dyn optim::Rule>>, optim::RmsProp, optim::Schedule, optim::Sgd,
    transforms::Compiled<Array, Array>, transforms::CompiledMut<Array, Array, Array>,
    transforms::CustomFunction<Array, Array>,
}

assert_traits! { [Unpin]
    compare::CompareOptions, io::LoadOptions, io::ReadOptions, io::SaveOptions, tree::Visitor,
    tree::VisitorMut,
}
