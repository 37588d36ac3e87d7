//! The folders that the first release's `mlx quantize` and `mlx lora` wrote, against PyTorch.

use mlx_lm::{Message, Source, Tokenizer, lora};
use mlx_rs::Result;

use crate::fixtures::{assert_verifies, model, path, tokenizer};

#[test]
fn quantized_folders_give_pytorchs_activations() {
    for name in ["4-bit", "3-bit", "mxfp4", "mxfp8", "nvfp4"] {
        let name = format!("../released/{name}");
        let model = model(&name);
        assert!(model.warnings().is_empty(), "{name}: {:?}", model.warnings());
        assert_verifies(&model, &name);
    }
}

#[test]
fn a_quantized_folder_has_the_tokenizer_and_template_of_its_source() -> Result<()> {
    let encode = |tokenizer: Tokenizer| tokenizer.encode_chat(&[Message::user("Who?")], ());
    let stored = Tokenizer::load(&Source::open(path("../released/4-bit"))?)?;
    assert_eq!(encode(stored)?, encode(tokenizer("llama3"))?);
    Ok(())
}

#[test]
fn an_adapter_folder_gives_pytorchs_activations() -> Result<()> {
    let mut model = model("llama3");
    assert_eq!(lora::load(&mut model, path("../released/adapter"))?, 14);
    assert_verifies(&model, "../released/adapter");
    Ok(())
}
