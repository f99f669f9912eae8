//! Reads a tokenizer from whichever of its forms a checkpoint has.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use sentencepiece_model::{ModelType, SentencePieceModel};
use serde_json::{Value, json};

use super::pieces::{Kind, Pieces, Scheme, SentencePiece, byte_alphabet};
use crate::{
    checkpoint::{
        ModelFiles,
        container::Metadata,
        files::{
            ADDED_TOKENS, MERGES, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, TOKENIZER_MODEL, VOCAB, WORD_PIECES,
        },
    },
    domain::{Code, Error, Result, ensure, fail},
};

/// The largest real vocabularies have 262,144.
const MAX_TOKENS: usize = 1 << 20;

/// Real SentencePiece and tiktoken files reach 5 MB.
const MAX_MODEL_BYTES: usize = 16 << 20;

pub enum Source {
    Json(String),
    Pieces(Pieces),
}

fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    Code::BadCheckpoint.because(format!("{name} is damaged: {cause}"))
}

/// The numbers are SentencePiece's, which GGUF took over.
fn kind(number: i64) -> Kind {
    match number {
        2 => Kind::Unknown,
        3 => Kind::Special,
        4 => Kind::Added,
        5 | 6 => Kind::Unmerged,
        _ => Kind::Ordinary,
    }
}

/// The tokenizer, and its settings as tokenizer_config.json has them.
pub fn read(files: &ModelFiles, metadata: Option<&Metadata>, family: &str) -> Result<(Source, Value)> {
    if let Some(metadata) = metadata {
        return from_gguf(metadata);
    }
    let mut settings = json!({});
    for name in [TOKENIZER_CONFIG, SPECIAL_TOKENS].into_iter().filter(|name| files.has(name)) {
        files.json(name)?.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
    }
    if files.has(TOKENIZER) {
        return Ok((Source::Json(files.text(TOKENIZER)?), settings));
    }
    let class = settings["tokenizer_class"].as_str().unwrap_or(family).to_lowercase();
    let splitter = |usual: &str| match () {
        () if class.contains("qwen") => "qwen2".into(),
        () if class.contains("neox") => "gpt-neox".into(),
        () => usual.to_owned(),
    };
    let model = files
        .iter()
        .map(|file| file.name.as_str())
        .find(|name| *name == TOKENIZER_MODEL || name.ends_with(".tiktoken"));
    let mut pieces = match model {
        Some(name) => {
            let bytes = files.bytes(name)?;
            ensure!(
                bytes.len() <= MAX_MODEL_BYTES,
                TooLarge,
                "{name} is over the limit of {} MiB",
                MAX_MODEL_BYTES >> 20
            );
            // SentencePiece's file opens with its first field, whose tag is a line feed.
            if bytes.starts_with(b"\n") {
                from_sentence_piece(name, &bytes)?
            } else {
                from_tiktoken(name, &files.text(name)?, splitter("llama3"))?
            }
        }
        None if files.has(VOCAB) => from_merges(files, splitter("gpt-2"))?,
        None if files.has(WORD_PIECES) => {
            let tokens =
                files.text(WORD_PIECES)?.lines().take(MAX_TOKENS).map(|token| (token.into(), Kind::Ordinary)).collect();
            Pieces { tokens, scheme: Scheme::Bytes { merges: None, splitter: "WordPiece".into() } }
        }
        None => fail!(
            MissingFile,
            "there is no {TOKENIZER}, {TOKENIZER_MODEL} or {VOCAB}; put the tokenizer beside the weights"
        ),
    };
    add_tokens(&mut pieces, files, &settings)?;
    if matches!(pieces.scheme, Scheme::SentencePiece(_)) {
        // Added pieces are found in a text before its spaces are marked.
        pieces
            .tokens
            .iter_mut()
            .filter(|(token, kind)| *kind == Kind::Added && token.len() > '▁'.len_utf8())
            .for_each(|(token, _)| *token = token.replace('▁', " "));
    }
    if class.contains("glm") {
        settings[super::PREFIX] = json!(["[gMASK]", "<sop>"]);
    }
    if let (Scheme::SentencePiece(own), Some(stated)) = (&mut pieces.scheme, settings["add_prefix_space"].as_bool()) {
        own.leading_space = stated;
    }
    // These forms do not say what starts a text. The models that use them start with BOS, but for Qwen and GLM.
    if settings["add_bos_token"].is_null() {
        settings["add_bos_token"] = (model.is_some() && !class.contains("qwen") && !class.contains("glm")).into();
    }
    Ok((Source::Pieces(pieces), settings))
}

fn from_gguf(metadata: &Metadata) -> Result<(Source, Value)> {
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let list = |key: &str| get(key).as_array().into_iter().flatten();
    let texts = |key: &str| list(key).map(|text| text.as_str().unwrap_or("").to_owned());
    let kinds =
        list("token_type").map(|number| kind(number.as_i64().unwrap_or(1))).chain(std::iter::repeat(Kind::Ordinary));
    let tokens: Vec<_> = texts("tokens").zip(kinds).collect();
    ensure!(!tokens.is_empty(), MissingFile, "the GGUF holds no tokenizer");
    let (model, splitter) =
        (get("model").as_str().unwrap_or("unnamed"), get("pre").as_str().unwrap_or("an unnamed splitter"));
    let scheme = match model {
        "llama" | "t5" => Scheme::SentencePiece(SentencePiece {
            scores: list("scores").map(|score| score.as_f64().unwrap_or(0.0) as f32).collect(),
            unigram: model == "t5",
            leading_space: *get("add_space_prefix") != false,
            squeeze_spaces: *get("remove_extra_whitespaces") == true,
            character_map: list("precompiled_charsmap")
                .filter_map(|byte| byte.as_i64().map(|byte| byte as u8))
                .collect(),
        }),
        _ => Scheme::Bytes {
            merges: Some(texts("merges").collect()),
            splitter: if model == "gpt2" { splitter } else { model }.into(),
        },
    };
    let token = |key: &str| tokens.get(get(key).as_u64()? as usize).map(|(token, _)| token.clone());
    let usually_starts = model == "llama" || matches!(splitter, "llama3" | "llama-v3" | "llama-bpe" | "tekken");
    let settings = json!({
        "bos_token": token("bos_token_id"),
        "eos_token": token("eos_token_id"),
        "add_bos_token": get("add_bos_token").as_bool().unwrap_or(usually_starts),
        "add_eos_token": get("add_eos_token"),
    });
    Ok((Source::Pieces(Pieces { tokens, scheme }), settings))
}

fn from_sentence_piece(name: &str, bytes: &[u8]) -> Result<Pieces> {
    let model = SentencePieceModel::from_slice(bytes).map_err(|error| damaged(name, error))?;
    ensure!(model.pieces().len() <= MAX_TOKENS, TooLarge, "{name} has over {MAX_TOKENS} pieces");
    let (method, normalizer) =
        (model.trainer().map_or(ModelType::Unigram, |trainer| trainer.model_type()), model.normalizer());
    ensure!(
        matches!(method, ModelType::Unigram | ModelType::Bpe)
            && !model.trainer().is_some_and(|trainer| trainer.treat_whitespace_as_suffix()),
        UnsupportedFormat,
        "{name} is a SentencePiece model of words, of characters or with trailing spaces, which is not supported"
    );
    let scheme = Scheme::SentencePiece(SentencePiece {
        scores: model.pieces().iter().map(|piece| piece.score()).collect(),
        unigram: method == ModelType::Unigram,
        leading_space: normalizer.is_none_or(|normalizer| normalizer.add_dummy_prefix()),
        squeeze_spaces: normalizer.is_none_or(|normalizer| normalizer.remove_extra_whitespaces()),
        character_map: normalizer.map_or_else(Vec::new, |normalizer| normalizer.precompiled_charsmap().to_vec()),
    });
    Ok(Pieces {
        tokens: model.pieces().iter().map(|piece| (piece.piece().into(), kind(piece.r#type() as i64))).collect(),
        scheme,
    })
}

/// Puts a token at its id, filling any gap before it.
fn place(tokens: &mut Vec<(String, Kind)>, id: usize, token: String, kind: Kind) -> Result<()> {
    ensure!(id < MAX_TOKENS, TooLarge, "the tokenizer has the id {id}, and the limit is {MAX_TOKENS}");
    tokens.extend((tokens.len()..=id).map(|gap| (format!("<unused {gap}>"), Kind::Unmerged)));
    tokens[id] = (token, kind);
    Ok(())
}

/// A line is a token's bytes in base 64, and its id.
fn from_tiktoken(name: &str, text: &str, splitter: String) -> Result<Pieces> {
    let (alphabet, mut tokens) = (byte_alphabet(), Vec::new());
    for (number, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let parsed =
            line.split_once(' ').and_then(|(token, id)| BASE64_STANDARD.decode(token).ok().zip(id.trim().parse().ok()));
        let (bytes, id) = parsed.ok_or_else(|| {
            damaged(name, format!("it is not SentencePiece, and line {} is not tiktoken", number + 1))
        })?;
        place(&mut tokens, id, bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect(), Kind::Ordinary)?;
    }
    Ok(Pieces { tokens, scheme: Scheme::Bytes { merges: None, splitter } })
}

fn from_merges(files: &ModelFiles, splitter: String) -> Result<Pieces> {
    let ids: HashMap<String, usize> =
        serde_json::from_str(&files.text(VOCAB)?).map_err(|error| damaged(VOCAB, error))?;
    let mut tokens = Vec::new();
    ids.into_iter().try_for_each(|(token, id)| place(&mut tokens, id, token, Kind::Ordinary))?;
    let text = files.text(MERGES)?;
    let merges = text.lines().filter(|line| !line.starts_with("#version")).take(4 * MAX_TOKENS).map(String::from);
    Ok(Pieces { tokens, scheme: Scheme::Bytes { merges: Some(merges.collect()), splitter } })
}

/// Tokens added after training, and those that the settings name as special.
fn add_tokens(pieces: &mut Pieces, files: &ModelFiles, settings: &Value) -> Result<()> {
    let listed = if files.has(ADDED_TOKENS) { files.json(ADDED_TOKENS)? } else { Value::Null };
    for (token, id) in listed.as_object().into_iter().flatten().filter_map(|(token, id)| Some((token, id.as_u64()?))) {
        place(&mut pieces.tokens, id as usize, token.clone(), Kind::Added)?;
    }
    for (id, entry) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let (Ok(id), Some(token)) = (id.parse::<usize>(), entry["content"].as_str()) else { continue };
        if pieces.tokens.get(id).is_none_or(|(_, kind)| *kind != Kind::Unknown) {
            place(
                &mut pieces.tokens,
                id,
                token.into(),
                if entry["special"] == true { Kind::Special } else { Kind::Added },
            )?;
        }
    }
    let named = ["bos_token", "eos_token", "pad_token", "unk_token"].map(|key| super::token_text(&settings[key]));
    for (token, kind) in &mut pieces.tokens {
        if *kind != Kind::Unknown && named.contains(&Some(token)) {
            *kind = Kind::Special;
        }
    }
    Ok(())
}
