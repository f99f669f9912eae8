//! Builds a tokenizer from a bare list of pieces, as the formats other than tokenizer.json give it.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::domain::{Result, ensure, fail};

/// Deriving merges looks up both halves of every cut of every piece. Real vocabularies need a fiftieth of this.
const MAX_MERGE_WORK: usize = 1 << 30;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK: [&str; 6] = [
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
    r"\s+$",
    r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
    r"\p{N}",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ordinary,
    /// Stands for one byte, or only fills a place.
    Unmerged,
    Unknown,
    /// Matched whole wherever it stands in a text.
    Added,
    Special,
}

pub enum Scheme {
    /// Byte-level BPE. With no merges, a lower id merges first. `splitter` is llama.cpp's name for how text is cut.
    Bytes {
        merges: Option<Vec<String>>,
        splitter: String,
    },
    SentencePiece(SentencePiece),
}

#[derive(Default)]
pub struct SentencePiece {
    pub scores: Vec<f32>,
    pub unigram: bool,
    pub leading_space: bool,
    pub squeeze_spaces: bool,
    pub character_map: Vec<u8>,
}

pub struct Pieces {
    /// By id.
    pub tokens: Vec<(String, Kind)>,
    pub scheme: Scheme,
}

/// How byte-level vocabularies write bytes: printable ones as themselves, the others from U+0100 on.
pub fn byte_alphabet() -> [char; 256] {
    let mut stand_ins = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        printable @ (33..=126 | 161..=172 | 174..=255) => printable.into(),
        _ => stand_ins.next().unwrap_or_default(),
    })
}

impl Pieces {
    fn ordinary(&self) -> impl Iterator<Item = (&str, usize)> {
        let numbered = self.tokens.iter().enumerate().filter(|(_, (_, kind))| *kind == Kind::Ordinary);
        numbered.map(|(id, (token, _))| (token.as_str(), id))
    }

    /// Every way to join two pieces into a third, that of the lowest `rank` first.
    fn merges(&self, rank: impl Fn(usize) -> f32) -> Result<Vec<[&str; 2]>> {
        let work = self.ordinary().map(|(token, _)| token.len().saturating_pow(2)).fold(0, usize::saturating_add);
        ensure!(work <= MAX_MERGE_WORK, TooLarge, "the tokenizer's pieces are too many or too long");
        let ids: HashMap<_, _> = self.ordinary().collect();
        let cuts = self
            .ordinary()
            .flat_map(|(token, id)| token.char_indices().skip(1).map(move |(at, _)| (id, token.split_at(at))));
        let merges =
            cuts.filter_map(|(id, (left, right))| Some((rank(id), (*ids.get(left)?, *ids.get(right)?), [left, right])));
        Ok(merges.sorted_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(.., pair)| pair).collect())
    }

    /// What tokenizer.json would hold, less the tokens put around a text.
    pub fn to_json(&self) -> Result<Value> {
        let first_ids = self.tokens.iter().enumerate().unique_by(|(_, (token, _))| token);
        let vocab: serde_json::Map<_, _> =
            first_ids.clone().map(|(id, (token, _))| (token.clone(), id.into())).collect();
        let added = first_ids.filter(|(_, (token, kind))| {
            !token.is_empty() && matches!(kind, Kind::Added | Kind::Special | Kind::Unknown)
        });
        let added = added.map(|(id, (token, kind))| {
            json!({"id": id, "content": token, "special": *kind != Kind::Added,
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let mut json = match &self.scheme {
            Scheme::Bytes { merges, splitter } => self.byte_level(merges.as_deref(), splitter)?,
            Scheme::SentencePiece(settings) => self.sentence_piece(settings)?,
        };
        if json["model"]["type"] == "BPE" {
            json["model"]["vocab"] = vocab.into();
        }
        json["added_tokens"] = added.collect();
        Ok(json)
    }

    fn byte_level(&self, listed: Option<&[String]>, splitter: &str) -> Result<Value> {
        // The patterns, whether accents are composed first, and whether a word in the vocabulary is taken whole.
        let (patterns, composed, whole_words): (&[&str], _, _) = match splitter {
            "gpt-2" | "phi-2" => (&[GPT2], false, false),
            "olmo" | "mpt" | "gpt-neox" => (&[GPT2], true, false),
            "smollm" | "starcoder" | "refact" | "command-r" => (&[r"\p{N}", GPT2], false, false),
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "glm4" | "chatglm-bpe" => (&[LLAMA3], false, true),
            "dbrx" | "smaug-bpe" => (&[LLAMA3], false, false),
            "qwen2" | "deepseek-r1-qwen" => (&[QWEN2], true, false),
            "tekken" | "pixtral" => (&[TEKKEN], false, true),
            "gpt-4o" => (&[O200K], false, false),
            "deepseek-llm" => (&DEEPSEEK, false, false),
            other => fail!(
                UnsupportedFormat,
                "the tokenizer cuts text as {other:.60}, which is not implemented; an attribution still works"
            ),
        };
        let merges = match listed {
            Some(lines) => lines.iter().filter_map(|line| line.split_once(' ')).map(<[&str; 2]>::from).collect(),
            None => self.merges(|id| id as f32)?,
        };
        let splits = patterns.iter().map(
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
        );
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        Ok(json!({
            "normalizer": composed.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits.chain([bytes.clone()]).collect_vec()},
            "decoder": bytes,
            "model": {"type": "BPE", "merges": merges, "ignore_merges": whole_words || listed.is_none()},
        }))
    }

    fn sentence_piece(&self, settings: &SentencePiece) -> Result<Value> {
        let score = |id: usize| settings.scores.get(id).copied().unwrap_or(-1e9);
        let unknown = self.tokens.iter().position(|(_, kind)| *kind == Kind::Unknown);
        let byte_fallback = self.tokens.iter().any(|(token, _)| token == "<0x00>");
        let model = if settings.unigram {
            let vocab = self.tokens.iter().enumerate().map(|(id, (token, _))| (token, score(id))).collect_vec();
            json!({"type": "Unigram", "unk_id": unknown, "vocab": vocab, "byte_fallback": byte_fallback})
        } else {
            json!({"type": "BPE", "unk_token": unknown.map(|id| &self.tokens[id].0), "fuse_unk": true,
                   "byte_fallback": byte_fallback, "merges": self.merges(|id| -score(id))?})
        };
        let replace =
            |pattern: Value, content: &str| json!({"type": "Replace", "pattern": pattern, "content": content});
        let mut normalizers = Vec::new();
        if !settings.character_map.is_empty() {
            normalizers.push(
                json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(&settings.character_map)}),
            );
        }
        if settings.squeeze_spaces {
            normalizers.extend([replace(json!({"Regex": " {2,}"}), " "), replace(json!({"Regex": r" \z"}), "")]);
        }
        // As in transformers, a text that starts with a space gets no second one.
        let prepend = if settings.leading_space { "first" } else { "never" };
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": false},
            "decoder": {"type": "Sequence", "decoders": [replace(json!({"String": "▁"}), " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": model,
        }))
    }
}
