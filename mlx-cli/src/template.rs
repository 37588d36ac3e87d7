//! The flag that sets a chat template's variables.

use mlx_lm::TemplateOptions;
use serde_json::Value;

use crate::output;

/// `--template-var`
#[derive(clap::Args)]
pub struct TemplateArgs {
    /// Set a variable of the chat template, such as enable_thinking=false; VALUE is JSON, or else
    /// a string; it can be given several times
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse)]
    template_var: Vec<(String, String)>,
}

impl TemplateArgs {
    pub fn is_empty(&self) -> bool {
        self.template_var.is_empty()
    }

    pub fn options(&self) -> TemplateOptions {
        let mut options = TemplateOptions::new();
        for (name, text) in &self.template_var {
            if matches!(&**text, "True" | "False" | "None") {
                output::warn(format_args!(
                    "{name} is the string \"{text}\"; JSON has true, false and null"
                ));
            }
            let value = serde_json::from_str(text).unwrap_or_else(|_| Value::from(&**text));
            options = options.variable(name, value);
        }
        options
    }
}

fn parse(argument: &str) -> Result<(String, String), &'static str> {
    match argument.split_once('=').map(|(name, value)| (name.trim(), value)) {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("expected NAME=VALUE, such as enable_thinking=false"),
    }
}
