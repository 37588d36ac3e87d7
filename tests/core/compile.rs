use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use mlx_rs::nn::{Dropout, Linear, Mode, lora};
use mlx_rs::prelude::*;
use mlx_rs::transforms::{CompileMode, checkpoint, graph_to_text, set_compile_mode};

use crate::reference::{assert_recorded, floats, inputs, layer};
use crate::support::{assert_error, isolated};

fn draw() -> Result<Array> {
    random::uniform(0.0, 1.0, [3], ())
}

#[test]
fn a_trace_is_reused_until_the_signature_changes() -> Result<()> {
    let traces = AtomicUsize::new(0);
    let scaled = compile(|(x, factor): &(Array, f32)| {
        traces.fetch_add(1, Relaxed);
        x * f64::from(*factor)
    });
    let run = |values: &[f32], factor| -> Result<_> {
        Ok((scaled.call(&(floats(values), factor))?.to_vec::<f32>()?, traces.load(Relaxed)))
    };
    assert_eq!(run(&[1.0], 2.0)?, (vec![2.0], 1));
    assert_eq!(run(&[4.0], 2.0)?, (vec![8.0], 1));
    assert_eq!(run(&[4.0], 3.0)?, (vec![12.0], 2));
    assert_eq!(run(&[1.0, 2.0], 3.0)?, (vec![3.0, 6.0], 3));
    assert_eq!(Stream::new(Device::current())?.scope(|| run(&[1.0], 2.0))?, (vec![2.0], 4));
    assert_eq!(run(&[5.0], 2.0)?, (vec![10.0], 4));
    Ok(())
}

#[test]
fn compiled_results_match_python() -> Result<()> {
    assert_recorded(&compile(layer).call(&inputs()?)?, "layer");
    Ok(())
}

#[test]
fn a_new_function_never_runs_an_earlier_one_s_trace() -> Result<()> {
    for shift in 0..50 {
        let shifted = compile(move |x: &Array| x.reshape(vec![1; shift]));
        let other = thread::scope(|s| s.spawn(|| shifted.call(&floats(&[1.0]))).join().unwrap())?;
        assert_eq!((other.ndim(), shifted.call(&floats(&[1.0]))?.ndim()), (shift, shift));
    }
    Ok(())
}

#[test]
fn a_compiled_function_can_call_itself() -> Result<()> {
    type Countdown = mlx_rs::transforms::Compiled<'static, Array, Array>;
    static SHORTER: std::sync::LazyLock<Countdown> = std::sync::LazyLock::new(|| {
        compile(|x: &Array| match x.size() {
            1 => x.sum(..),
            size => x.sum(..)? + SHORTER.call(&floats(&vec![1.0; size - 1]))?,
        })
    });
    assert_eq!(SHORTER.call(&floats(&[1.0; 4]))?.item::<f32>()?, 10.0);
    Ok(())
}

#[test]
fn shapeless_traces_once() -> Result<()> {
    let traces = AtomicUsize::new(0);
    let doubled = compile(|x: &Array| {
        traces.fetch_add(1, Relaxed);
        x + x
    });
    // SAFETY: the function is element-wise.
    let doubled = unsafe { doubled.shapeless() };
    assert_eq!(doubled.call(&floats(&[1.0]))?.to_vec::<f32>()?, [2.0]);
    assert_eq!(doubled.call(&floats(&[1.0, 2.0]))?.to_vec::<f32>()?, [2.0, 4.0]);
    assert_eq!(traces.load(Relaxed), 1);
    Ok(())
}

#[derive(Tree)]
struct Totals {
    sum: Array,
    history: Vec<Array>,
    calls: i32,
}

fn totals() -> Totals {
    Totals { sum: floats(&[1.0]), history: Vec::new(), calls: 0 }
}

#[test]
fn state_is_updated_on_every_call() -> Result<()> {
    let add = compile_mut(|totals: &mut Totals, x: &Array| {
        let before = totals.sum.clone();
        totals.sum = (&before + x)?;
        Ok(before)
    });
    let mut totals = totals();
    for (x, before) in [(2.0, 1.0), (4.0, 3.0), (8.0, 7.0)] {
        assert_eq!(add.call(&mut totals, &floats(&[x]))?.item::<f32>()?, before);
    }
    assert_eq!(totals.sum.item::<f32>()?, 15.0);
    Ok(())
}

#[test]
fn a_failed_trace_leaves_the_state_s_arrays() -> Result<()> {
    for message in ["structure", "constant", "gave up"] {
        let step = compile_mut(|totals: &mut Totals, (): &()| {
            totals.sum = totals.sum.exp()?;
            match message {
                "structure" => totals.history.push(totals.sum.clone()),
                "constant" => totals.calls += 1,
                _ => return Err(Error::other(message)),
            }
            Ok(())
        });
        let mut totals = totals();
        assert_error(step.call(&mut totals, &()), &[message]);
        assert_eq!(totals.sum.item::<f32>()?, 1.0);
    }
    Ok(())
}

#[test]
fn a_refused_change_is_named_by_its_path() -> Result<()> {
    #[derive(Tree)]
    struct Run {
        totals: Totals,
        layers: (Linear, Dropout),
        cache: Option<Array>,
        limit: Option<i32>,
        named: BTreeMap<String, Array>,
        #[tree(constant)]
        label: [u8; 2],
    }
    type Change = fn(&mut Run, &Array);
    let changes: [(Change, &str); 10] = [
        (|run, _| run.totals.calls += 1, r#"changed "totals.calls""#),
        (|run, _| run.label[1] = 1, r#"changed "label""#),
        (|run, _| run.limit = Some(1), r#"changed "limit""#),
        (|run, _| nn::set_mode(run, Mode::Eval), r#"changed "layers.1.mode""#),
        (|run, x| run.cache = Some(x.clone()), r#"added "cache""#),
        (|run, _| nn::freeze(&mut run.totals), r#"froze "totals.sum""#),
        (|run, _| nn::unfreeze(&mut run.layers), r#"unfroze "layers.0.bias", "layers.0.weight""#),
        (|run, _| run.named.clear(), r#"changed "named", and removed "named.old""#),
        (
            |run, x| run.totals.history.push(x.clone()),
            r#"added "totals.history.0", and changed "totals.history""#,
        ),
        (
            |run, _| drop(lora::attach(&mut run.layers, |_| true, ())),
            r#""layers.0.lora_b", "layers.0.scale", and changed "layers.0""#,
        ),
    ];
    for (change, expected) in changes {
        let mut run = Run {
            totals: totals(),
            layers: (Linear::new(1, 1, ())?, Dropout::new(0.5)?),
            cache: None,
            limit: None,
            named: BTreeMap::from([("old".into(), floats(&[1.0]))]),
            label: [0; 2],
        };
        nn::freeze(&mut run.layers);
        let step = compile_mut(|run: &mut Run, x: &Array| {
            change(run, x);
            Ok(())
        });
        assert_error(step.call(&mut run, &floats(&[1.0])), &[&format!(" {expected};")]);
    }
    let count = compile_mut(|count: &mut i32, (): &()| Ok(std::mem::replace(count, 1)));
    assert_error(count.call(&mut 0, &()), &["it changed the state itself"]);
    Ok(())
}

#[test]
fn an_array_of_the_state_may_change_its_shape_and_dtype() -> Result<()> {
    let append = compile_mut(|totals: &mut Totals, x: &Array| {
        totals.sum = ops::concatenate([&totals.sum, x], 0)?.astype(Dtype::Int32)?;
        Ok(())
    });
    let mut totals = totals();
    append.call(&mut totals, &floats(&[2.0]))?;
    append.call(&mut totals, &floats(&[3.0]))?;
    assert_eq!(totals.sum.to_vec::<i32>()?, [1, 2, 3]);
    Ok(())
}

#[test]
fn a_placeholder_that_escapes_is_an_error_to_read() -> Result<()> {
    let escaped = std::sync::OnceLock::new();
    compile(|x: &Array| escaped.get_or_init(|| x.clone()).exp()).call(&floats(&[0.0]))?;
    assert!(escaped.get().unwrap().to_vec::<f32>().is_err());
    assert!(escaped.get().unwrap().exp()?.eval().is_err());
    Ok(())
}

#[test]
fn seeded_draws_are_python_s_whether_compiled_or_not() {
    isolated(|| {
        let sampler = compile(|(): &()| draw());
        let plain = || draw();
        let compiled = || sampler.call(&());
        let checkpointed = || checkpoint(|(): &()| draw(), &());
        let elsewhere = || thread::spawn(draw).join().unwrap();
        let orders: [[&dyn Fn() -> Result<Array>; 3]; 3] = [
            [&plain, &plain, &elsewhere],
            [&compiled, &compiled, &plain],
            [&checkpointed, &compiled, &checkpointed],
        ];
        for [first, second, third] in orders {
            random::seed(7 << 32 | 42)?;
            assert_recorded(&ops::stack(&[first()?, second()?, third()?], 0)?, "draws");
        }
        let saved = random::state()?;
        let next = draw()?.to_vec::<f32>()?;
        random::set_state(&saved)?;
        assert_eq!(draw()?.to_vec::<f32>()?, next);
        assert_error(compile(|(): &()| random::seed(1)).call(&()), &["traced"]);
        Ok(())
    });
}

#[test]
fn unseeded_threads_draw_different_numbers() {
    isolated(|| {
        let [a, b] = [(); 2].map(|()| thread::spawn(|| draw()?.to_vec::<f32>()).join().unwrap());
        assert_ne!(a?, b?);
        Ok(())
    });
}

#[test]
fn the_mode_decides_what_is_fused() {
    isolated(|| {
        let graph =
            || graph_to_text(&compile(|x: &Array| x.cos()?.sin()).call(&floats(&[1.0]))?, &[]);
        let has_our_kernels = mlx_rs::cpu::kernels() != mlx_rs::cpu::Kernels::Stock;
        let fuses = has_our_kernels || Device::current() != Device::cpu();
        assert_eq!(graph()?.contains("CompiledCosSin"), fuses);
        set_compile_mode(CompileMode::NoFuse);
        assert!(!graph()?.contains("Compiled"));

        let reads = compile(|x: &Array| Array::scalar(x.item::<f32>()?));
        assert_error(reads.call(&floats(&[1.0])), &["compile"]);
        set_compile_mode(CompileMode::Disabled);
        assert_eq!(reads.call(&floats(&[1.0]))?.item::<f32>()?, 1.0);
        Ok(())
    });
}

#[test]
fn views_that_undo_each_other_are_left_out_and_no_others() -> Result<()> {
    let x = ops::arange(0, 8, 1, Dtype::Float32)?.reshape([2, 2, 2])?;
    x.eval()?;
    let turn = |x: &Array| x.transpose([1, 2, 0]);
    let back = compile(|x: &Array| {
        turn(x)?
            .transpose([2, 0, 1])?
            .flatten(0, 1)?
            .reshape([8])?
            .reshape([2, 2, 2])?
            .cumsum(0, ())
    });
    let (back, onward) = (back.call(&x)?, compile(|x: &Array| turn(&turn(x)?)? + 0).call(&x)?);
    let graph = graph_to_text(&back, &[])?;
    assert!(!graph.contains("Transpose") && !graph.contains("Reshape"), "{graph}");
    assert_eq!(back.to_vec::<f32>()?, [0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 10.0]);
    assert_eq!(onward.to_vec::<f32>()?, [0.0, 2.0, 4.0, 6.0, 1.0, 3.0, 5.0, 7.0]);
    Ok(())
}
