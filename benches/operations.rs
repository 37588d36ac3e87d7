//! Times operations and models on the CPU. `scripts/bench/pytorch.py` runs it beside PyTorch.
//!
//! Each line of input names a job, and gets one line of JSON back: its times, plain and compiled.

#[path = "../examples/gpt2/model.rs"]
mod gpt2;
#[path = "../examples/classify/resnet.rs"]
mod resnet;
mod support;

use std::io;
use std::time::{Duration, Instant};

use anyhow::bail;
use mlx_lm::{LoadOptions, Model, Source};
use mlx_rs::nn::losses::cross_entropy;
use mlx_rs::nn::{MaxPool2d, Mode, PoolOptions};
use mlx_rs::ops::{ConvOptions, ConvTransposeOptions};
use mlx_rs::optim::AdamW;
use mlx_rs::prelude::*;
use resnet::ResNet;
use serde_json::json;

const MIN_REPEATS: usize = 3;
const MIN_TIME: Duration = Duration::from_millis(600);

/// Its argument says whether to run compiled.
type Job = Box<dyn FnMut(bool) -> Result<()>>;
type Step<S, Y> = fn(&mut S, &[Array]) -> Result<Y>;

fn normal(shape: &[i32]) -> Result<Array> {
    random::normal(shape, ())
}

/// A job that evaluates `step`'s result and its state.
fn stepping<S: Tree + 'static, Y: Tree + Clone + Send + 'static>(
    mut state: S,
    inputs: Vec<Array>,
    step: Step<S, Y>,
) -> Result<Job> {
    eval((&state, &inputs))?;
    let compiled = compile_mut(move |state, inputs: &Vec<Array>| step(state, inputs));
    Ok(Box::new(move |is_compiled| {
        let result = match is_compiled {
            true => compiled.call(&mut state, &inputs)?,
            false => step(&mut state, &inputs)?,
        };
        eval((&result, &state))
    }))
}

fn resnet_gradients(model: &mut ResNet, x: &[Array]) -> Result<Vec<Array>> {
    let loss = |model: &mut ResNet| cross_entropy(&model.forward(&x[0])?, &x[1], ())?.mean(..);
    Ok(mlx_rs::tree::leaves(&nn::value_and_grad(model, loss)?))
}

fn gpt2_step((model, optimizer): &mut (Model, AdamW), _: &[Array]) -> Result<Array> {
    // A model reads its tokens on the host, so they cannot be a compiled function's input.
    let text =
        Array::from_slice(&Vec::from_iter((0..4 * 129).map(|i| i * 7919 % 50257)), [4, 129])?;
    let (tokens, targets) = (text.get((.., ..-1))?, text.get((.., 1..))?);
    let loss =
        |model: &mut Model| cross_entropy(&model.forward(&tokens, None)?, &targets, ())?.mean(..);
    let (loss, gradients) = nn::value_and_grad(model, loss)?;
    optimizer.update(model, &gradients)?;
    Ok(loss)
}

fn model_job(name: &str) -> anyhow::Result<Job> {
    let images = |batch| normal(&[batch, 224, 224, 3]);
    Ok(match name {
        "ResNet-18 forward" => {
            let mut model = ResNet::new(1000)?;
            nn::set_mode(&mut model, Mode::Eval);
            stepping(model, vec![images(8)?], |model, x| model.forward(&x[0]))?
        }
        "ResNet-18 forward and backward" => {
            let mut model = ResNet::new(1000)?;
            nn::set_mode(&mut model, Mode::Train);
            let inputs = vec![images(4)?, random::randint(0, 1000, [4], ())?];
            stepping(model, inputs, resnet_gradients)?
        }
        "GPT-2 training step" => {
            let options = LoadOptions::new().architecture("gpt2", gpt2::Gpt2::new);
            let source = Source::open_any("openai-community/gpt2")?;
            let model = Model::load(&source, options.dtype(Dtype::Float32))?;
            let optimizer = AdamW::new(&model, 1e-5, ())?;
            stepping((model, optimizer), Vec::new(), gpt2_step)?
        }
        _ => bail!("there is no job {name:?}"),
    })
}

fn job(name: &str) -> anyhow::Result<Job> {
    const SQUARE: &[i32] = &[2048, 2048];
    const MAPS: &[i32] = &[8, 56, 56, 64];
    fn strided() -> ConvOptions {
        ConvOptions::new().stride(2).padding(1)
    }
    let (shapes, function): (&[&[i32]], Step<(), Array>) = match name {
        "conv_transpose2d" => (&[&[8, 28, 28, 128], &[64, 4, 4, 128]], |(), x| {
            ops::conv_transpose2d(&x[0], &x[1], ConvTransposeOptions::new().stride(2).padding(1))
        }),
        "strided convolution's input gradient" => (&[MAPS, &[128, 3, 3, 64]], |(), x| {
            grad(|input| ops::conv2d(input, &x[1], strided())?.square()?.sum(..), &x[0])
        }),
        "depthwise 3x3" => (&[MAPS, &[64, 3, 3, 1]], |(), x| {
            ops::conv2d(&x[0], &x[1], ConvOptions::new().padding(1).groups(64))
        }),
        "max pooling's gradient" => (&[&[8, 112, 112, 64]], |(), x| {
            let pool = MaxPool2d::new(3, PoolOptions::new().stride(2).padding(1))?;
            grad(|input| pool.forward(input)?.sum(..), &x[0])
        }),
        "transposing copy" => (&[SQUARE], |(), x| x[0].t()?.contiguous()),
        "sin" => (&[SQUARE], |(), x| x[0].sin()),
        "power(3)" => (&[SQUARE], |(), x| x[0].power(3)),
        "log" => (&[SQUARE], |(), x| x[0].abs()?.log()),
        "select" => (&[SQUARE, SQUARE], |(), x| ops::select(&x[0].greater(0)?, &x[0], &x[1])),
        "gelu" => (&[SQUARE], |(), x| nn::gelu(&x[0])),
        "silu" => (&[SQUARE], |(), x| nn::silu(&x[0])),
        "random normal" => (&[], |(), _| normal(SQUARE)),
        "embedding's gradient" => (&[&[8192, 512], &[4096, 512]], |(), x| {
            let rows = (ops::arange(0, 4096, 1, Dtype::Int32)? * 7919)?.remainder(8192)?;
            grad(|table| (table.take(&rows, 0)? * &x[1])?.sum(..), &x[0])
        }),
        _ => return model_job(name),
    };
    let inputs = shapes.iter().map(|shape| normal(shape)).collect::<Result<_>>()?;
    Ok(stepping((), inputs, function)?)
}

fn main() -> anyhow::Result<()> {
    support::require_release_build()?;
    Device::cpu().set_default();
    for line in io::stdin().lines() {
        let mut job = job(&line?)?;
        let mut time = |is_compiled| {
            let start = Instant::now();
            job(is_compiled).map(|()| start.elapsed().as_secs_f64())
        };
        let (_, first, start) = (time(false)?, time(true)?, Instant::now());
        let (mut plain, mut compiled) = (Vec::new(), Vec::new());
        while plain.len() < MIN_REPEATS || start.elapsed() < MIN_TIME {
            plain.push(time(false)?);
            compiled.push(time(true)?);
        }
        let [plain, compiled] = [plain, compiled].map(support::median);
        println!("{}", json!({"plain": plain, "compiled": compiled, "first_compiled": first}));
    }
    Ok(())
}
