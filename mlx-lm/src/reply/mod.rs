//! Splits a reply into reasoning, text and tool calls as it arrives.

mod call;
mod draft;
mod gemma;
mod harmony;
mod lexer;
mod literal;
mod mistral;
mod parser;
mod qwen;

pub use self::call::ToolCall;
pub use self::parser::ReplyParser;

/// Llama 3 may write this before a call.
const PYTHON_TAG: &str = "<|python_tag|>";

/// How a model marks its reasoning and its tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReplyFormat {
    /// The whole reply is text.
    Plain,
    /// `<think>`, and `<tool_call>` around either JSON or `<function=..>`. Many other families use
    /// these too.
    Qwen,
    /// Calls are JSON at the start of the reply, or after `<|python_tag|>`.
    Llama3,
    /// `[THINK]` and `[TOOL_CALLS]`.
    Mistral,
    /// `<|channel>thought` and `<|tool_call>`.
    Gemma4,
    /// Harmony: a series of messages, each with a channel and perhaps a recipient.
    GptOss,
}

/// A part of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Piece {
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// One whole call.
    ToolCall(ToolCall),
}

impl ReplyFormat {
    /// The format whose markers a chat template's source holds.
    pub(crate) fn of_template(source: &str) -> Self {
        let has_any = |markers: &[&str]| markers.iter().any(|marker| source.contains(marker));
        if source.contains(harmony::CHANNEL) && source.contains(harmony::MESSAGE) {
            Self::GptOss
        } else if has_any(&[gemma::CHANNEL, gemma::CALL]) {
            Self::Gemma4
        } else if has_any(&[mistral::THINK, mistral::CALLS]) {
            Self::Mistral
        } else if has_any(&[qwen::THINK, qwen::THINK_END, qwen::CALL]) {
            // Before Llama 3, whose fine-tunes keep its headers but take these.
            Self::Qwen
        } else if source.contains("<|start_header_id|>") && source.contains("ipython") {
            Self::Llama3
        } else {
            Self::Plain
        }
    }

    /// The token with which the model stops to wait for a tool, if it has one for that.
    pub(crate) fn call_end(self) -> Option<&'static str> {
        match self {
            Self::Llama3 => Some("<|eom_id|>"),
            Self::Gemma4 => Some("<|tool_response>"),
            Self::GptOss => Some("<|call|>"),
            Self::Plain | Self::Qwen | Self::Mistral => None,
        }
    }

    fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &[],
            Self::Qwen => qwen::MARKERS,
            Self::Llama3 => &[PYTHON_TAG],
            Self::Mistral => mistral::MARKERS,
            Self::Gemma4 => gemma::MARKERS,
            Self::GptOss => harmony::MARKERS,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ReplyFormat::{Gemma4, GptOss, Llama3, Mistral, Plain, Qwen};
    use super::*;

    #[test]
    fn a_templates_markers_name_its_format() {
        for (source, format) in [
            ("<|im_start|> <|tool_call|>", Plain),
            ("<|start_header_id|>", Plain),
            ("<|start_header_id|>ipython", Llama3),
            ("<|start_header_id|>ipython <tool_call>", Qwen),
            ("content.split('</think>')", Qwen),
            ("[TOOL_CALLS]", Mistral),
            ("<|channel>thought", Gemma4),
            ("<|channel|>final<|message|>", GptOss),
        ] {
            assert_eq!(ReplyFormat::of_template(source), format, "{source}");
        }
    }

    #[test]
    fn the_answer_follows_its_opening() {
        let tools = serde_json::Value::Null;
        for (format, prompt, opening) in [
            (Plain, "<think>\n", ""),
            (Qwen, "assistant\n", ""),
            (Qwen, "<think>\n", "\n</think>\n\n"),
            (Mistral, "[THINK]", "[/THINK]"),
            (Gemma4, "<|channel>thought\n", "<channel|>"),
            (GptOss, "<|start|>assistant", "<|channel|>final<|message|>"),
        ] {
            assert_eq!(ReplyParser::new(format, prompt, &tools).answer_opening(), opening);
            let mut parser = ReplyParser::new(format, &format!("{prompt}{opening}"), &tools);
            assert_eq!(parser.push("{}"), [Piece::Text("{}".into())]);
        }
    }
}
