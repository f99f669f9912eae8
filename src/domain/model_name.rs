//! The ways in which a caller names a model, and the places where its files can be.

use std::{fmt, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Code, Digest, Error, Name, Result, ensure, fail, json_as_text};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ModelName {
    Hub { repo: HubRepo, revision: Option<String> },
    File(PathBuf),
    Upload(Uuid),
    Content(Digest),
    Registered(Name),
}

json_as_text!(
    ModelName,
    "`hf:OWNER/NAME[/FILE.gguf][@REVISION]`, `file:PATH`, `upload:ID`, `sha256:DIGEST` or a registered name.",
    "hf:openai-community/gpt2"
);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HubRepo {
    pub owner: String,
    pub name: String,
    /// Which GGUF is meant, in a repository that holds several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

/// Where one copy of a model's files is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    Hub { repo: HubRepo, commit: String },
    Folder(PathBuf),
    Upload(Uuid),
}

/// Hub names become URL and cache paths, so nothing in them may climb out of either.
fn is_hub_segment(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !text.starts_with('.')
        && !text.contains("..")
}

fn parse_hub(text: &str) -> Option<ModelName> {
    let (id, revision) = text.split_once('@').map_or((text, None), |(id, revision)| (id, Some(revision)));
    let (owner, name) = id.split_once('/')?;
    let (name, file) = name
        .split_once('/')
        .filter(|(_, file)| file.ends_with(".gguf"))
        .map_or((name, None), |(name, file)| (name, Some(file)));
    let mut segments =
        [owner, name].into_iter().chain(revision.into_iter().chain(file).flat_map(|path| path.split('/')));
    segments.all(is_hub_segment).then(|| ModelName::Hub {
        repo: HubRepo { owner: owner.into(), name: name.into(), file: file.map(Into::into) },
        revision: revision.map(Into::into),
    })
}

impl ModelName {
    /// A card names its base by a Hub id, which a reference may have as its source or as its name.
    pub fn goes_by(&self, id: &str) -> bool {
        match self {
            Self::Hub { repo, .. } => repo.to_string().eq_ignore_ascii_case(id),
            Self::Registered(name) => name.to_string().eq_ignore_ascii_case(id),
            _ => false,
        }
    }
}

impl FromStr for ModelName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= 1024 && !text.contains(char::is_control),
            InvalidRequest,
            "a model is named in at most 1024 bytes, with no control characters"
        );
        let malformed = |form: &str| Code::InvalidRequest.because(format!("{text:?} is not of the form {form}"));
        match text.split_once(':') {
            Some(("hf", id)) => parse_hub(id).ok_or_else(|| malformed("hf:OWNER/NAME[@REVISION]")),
            Some(("file", "")) => Err(malformed("file:PATH")),
            Some(("file", path)) => Ok(Self::File(path.into())),
            Some(("upload", id)) => id.parse().map(Self::Upload).map_err(|_| malformed("upload:ID")),
            Some(("sha256", _)) => text.parse().map(Self::Content),
            _ => match text.parse() {
                Ok(name) => Ok(Self::Registered(name)),
                Err(_) => fail!(
                    InvalidRequest,
                    "{text:?} does not name a model; write hf:OWNER/NAME, file:PATH, upload:ID, sha256:DIGEST or a registered name"
                ),
            },
        }
    }
}

impl fmt::Display for HubRepo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.file.iter().try_for_each(|file| write!(f, "/{file}"))
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { repo, revision: None } => write!(f, "hf:{repo}"),
            Self::Hub { repo, revision: Some(revision) } => write!(f, "hf:{repo}@{revision}"),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Upload(id) => write!(f, "upload:{id}"),
            Self::Content(digest) => digest.fmt(f),
            Self::Registered(name) => name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_prints_as_it_was_written() {
        let digest = Digest::of("").to_string();
        let upload = format!("upload:{}", Uuid::nil());
        for text in [
            "hf:a/b",
            "hf:a/b.c@refs/pr/1",
            "hf:a/b/q4/c.gguf@v1",
            "file:/m/x y",
            "base v2",
            "acme/base",
            &digest,
            &upload,
        ] {
            assert_eq!(text.parse::<ModelName>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn names_that_could_leave_the_hub_cache_are_refused() {
        for text in [
            "hf:../b",
            "hf:a/b/c",
            "hf:a/b/../c.gguf",
            "hf:a/b@../../x",
            "hf:a/b@/etc",
            "hf:a/b?x=1",
            "hf:gpt2",
            "s3:a",
            "",
        ] {
            assert!(text.parse::<ModelName>().is_err(), "{text}");
        }
    }
}
