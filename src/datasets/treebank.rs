//! A treebank: sentences with the part of speech of each word, from CoNLL-U.

use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Dataset, DatasetKind, NamedFile, only_file};
use crate::domain::{Result, ensure, fail};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Treebank {
    pub sentences: Vec<Sentence>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sentence {
    /// The forms, spaced as the file says.
    pub text: String,
    /// Each word's bytes in the text, and its universal tag.
    pub words: Vec<(Range<usize>, String)>,
}

/// A sentence while its lines are read.
#[derive(Default)]
struct Builder {
    sentence: Sentence,
    /// What is left of a token that holds several words, and the id of its last word.
    multiword: Option<(Range<usize>, usize)>,
    space_is_due: bool,
}

impl Builder {
    fn append(&mut self, form: &str, misc: &str) -> Range<usize> {
        let text = &mut self.sentence.text;
        text.extend(self.space_is_due.then_some(' '));
        text.push_str(form);
        self.space_is_due = !misc.split('|').any(|note| note.eq_ignore_ascii_case("SpaceAfter=No"));
        text.len() - form.len()..text.len()
    }

    fn add_word(&mut self, id: usize, form: &str, tag: &str, misc: &str) {
        let span = match self.multiword.take().filter(|(_, last)| id <= *last) {
            // "didn't" is "did" and "n't", but no part of "du" is "de": such a word takes what is left of the token.
            Some((left, last)) => {
                let spelled = self.sentence.text[left.clone()].starts_with(form) && form.len() < left.len();
                let end = if spelled { left.start + form.len() } else { left.end };
                self.multiword = Some((if spelled { end..left.end } else { left.clone() }, last));
                left.start..end
            }
            None => self.append(form, misc),
        };
        self.sentence.words.push((span, tag.to_uppercase()));
    }
}

/// A line's ten fields. Tabs are the format's own separator; editors turn them into spaces.
fn fields(line: &str) -> Option<Vec<&str>> {
    let fields = if line.contains('\t') {
        line.trim_end().split('\t').map(str::trim).collect_vec()
    } else {
        line.split_whitespace().collect()
    };
    (fields.len() == 10 && fields.iter().take(4).all(|field| !field.is_empty())).then_some(fields)
}

impl Dataset for Treebank {
    const KIND: DatasetKind = DatasetKind::Treebank;

    fn parse(files: &[NamedFile]) -> Result<Self> {
        let (text, mut sentences, mut current) =
            (only_file(files, Self::KIND)?.text()?, Vec::new(), Builder::default());
        for (line, text) in
            (1..).zip(text.lines().map(str::trim_start)).filter(|(_, text)| !text.is_empty() && !text.starts_with('#'))
        {
            let Some(fields) = fields(text) else {
                let is_title = sentences.is_empty()
                    && current.sentence.text.is_empty()
                    && !text.starts_with(|c: char| c.is_ascii_digit());
                ensure!(is_title, BadDataset, "line {line} does not have the ten tab-separated fields of CoNLL-U");
                continue;
            };
            let (id, form, tag, misc) = (fields[0], fields[1], fields[3], fields[9]);
            let (first, last) =
                id.split_once('-').map_or((id, None), |(first, last)| (first, Some(last.parse::<usize>())));
            let (Ok(first), Ok(last)) = (first.parse::<usize>(), last.transpose()) else {
                ensure!(
                    id.parse::<f32>().is_ok() || id.eq_ignore_ascii_case("id"),
                    BadDataset,
                    "line {line}: {id:?} is not a word's id"
                );
                continue;
            };
            // Ids, not blank lines, mark where a sentence starts, so stray or lost blank lines change nothing.
            if first == 1 && !current.sentence.words.is_empty() {
                sentences.push(std::mem::take(&mut current).sentence);
            }
            let due = current.sentence.words.len() + 1;
            ensure!(first == due, BadDataset, "line {line}: the id is {id} where {due} was due");
            match last {
                Some(last) => current.multiword = Some((current.append(form, misc), last)),
                None => current.add_word(first, form, tag, misc),
            }
        }
        sentences.extend(Some(current.sentence).filter(|sentence| !sentence.words.is_empty()));
        let mut tags = sentences.iter().flat_map(|sentence| &sentence.words).map(|(_, tag)| tag);
        ensure!(
            tags.any(|tag| tag != "_"),
            BadDataset,
            "the file holds no CoNLL-U words with a universal part-of-speech tag"
        );
        Ok(Self { sentences })
    }

    fn builtin() -> Result<Self> {
        fail!(
            NotFound,
            "no treebank ships with Forebear; upload a CoNLL-U file to /v1/treebanks and name it as `treebank`"
        )
    }

    fn summary(&self) -> serde_json::Value {
        serde_json::json!({"sentences": self.sentences.len(), "words": self.sentences.iter().map(|sentence| sentence.words.len()).sum::<usize>()})
    }
}
