//! A decoder of one's own that breaks the rules gets an error, and never a wrong value.

use mlx_lm::{LoadOptions, Memory, Pass, Source};
use mlx_rs::prelude::*;

use crate::fixtures::path;
use crate::support::assert_error;
use crate::toy::{idle, toy};

type Forward = fn(&(), &Array, &mut Pass<'_>) -> Result<Array>;

/// Loads a model of these blocks, and runs it.
fn run(memory: &[Memory], blocks: &[Forward]) -> Result<Array> {
    let blocks = blocks.to_vec();
    let model = toy(memory, LoadOptions::new(), move |x, pass| {
        blocks.iter().try_fold(x, |x, &forward| pass.block(&(), x, forward))
    })?;
    let logits =
        model.forward(&Array::from_slice(&[1, 2, 3], [1, 3])?, Some(&mut model.new_cache()))?;
    // With no norm to tell its type, the embedding does.
    assert_eq!((model.dtype(), logits.dtype()), (Dtype::Bfloat16, Dtype::Bfloat16));
    Ok(logits)
}

fn attend((): &(), x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
    let head = x.expand_dims(1)?;
    pass.attend(&head, head.clone(), head.clone(), 1.0, ())?.squeeze(1)
}

fn share((): &(), x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
    pass.attend_shared(&x.expand_dims(1)?, 1.0, ())?.squeeze(1)
}

#[test]
fn each_broken_rule_is_named() -> Result<()> {
    use Memory::{Attention, None, Recurrent, Shared, Window};
    assert_eq!(run(&[Window(2), Shared(0)], &[attend, share])?.shape(), [1, 3, 384]);

    let twice: Forward = |block, x, pass| attend(block, &attend(block, x, pass)?, pass);
    let nested: Forward = |block, x, pass| pass.block(block, x.clone(), idle);
    let short: Forward = |block, x, pass| attend(block, &x.get((.., 1..))?, pass);
    for (memory, blocks, message) in [
        (&[None][..], &[idle as Forward][..], "has 1 blocks, not 2"),
        (&[None, None], &[idle], "ran 1 blocks, but lists 2"),
        (&[None, None], &[idle, idle, idle], "more than its 2 blocks"),
        (&[None, None], &[idle, nested], "block 1 runs another block"),
        (&[None, Window(0)], &[idle, attend], "cannot have Memory::Window(0)"),
        (&[Shared(1), Attention], &[share, attend], "cannot have Memory::Shared(1)"),
        (&[Recurrent, Shared(0)], &[idle, share], "cannot have Memory::Shared(0)"),
        (&[None, Attention], &[idle, idle], "block 1 did not use its Memory::Attention"),
        (&[None, Recurrent], &[idle, attend], "calls `attend`, but has Memory::Recurrent"),
        (&[None, Attention], &[idle, twice], "block 1 calls `attend` twice"),
        (&[None, Attention], &[idle, short], "lack 3 positions"),
    ] {
        assert_error(run(memory, blocks), &[message]);
    }
    Ok(())
}

#[test]
fn a_setting_of_the_wrong_type_is_named() -> Result<()> {
    #[derive(Debug, serde::Deserialize)]
    struct Settings {
        #[allow(dead_code)]
        hidden_size: String,
    }
    let config = mlx_lm::Config::load(&Source::open(path("llama3"))?)?;
    assert_error(config.settings::<Settings>(), &["hidden_size", "expected a string"]);
    Ok(())
}
