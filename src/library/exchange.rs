//! A reference as one file, for another installation to use without its weights.
//!
//! The file is the fingerprint, with what was computed from forward passes as further sections.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::derived::{in_bf16, live_key, zones_key};
use crate::{
    analysis::{
        attribution::{Fingerprint, LiveResponses, signature::ReferenceZones},
        bundle::Bundle,
    },
    checkpoint::Card,
    datasets::{Dataset, ProbeSet},
    domain::{Code, Digest, Error, FileEntry, Manifest, ModelName, Name, Result, fail},
    store::{ModelRow, Project},
};

/// The key in the file's description under which an export keeps what it adds.
const EXPORT: &str = "export";

/// Each section's name, which its tensors have before a slash, and the key that it is stored under.
fn sections() -> Result<[(&'static str, String); 2]> {
    Ok([("zones", zones_key(&ProbeSet::builtin()?)?), ("live", live_key())])
}

pub async fn export(project: &Project, model: &ModelRow) -> Result<Vec<u8>> {
    let Some(stored) = project.fingerprint(model.digest).await? else {
        fail!(NotFound, "{} has no fingerprint; register it with \"reference\": true", model.name)
    };
    let fingerprint = Bundle::<Value>::open(stored.path.clone())?;
    let (mut file, mut description) = (fingerprint.part(|name| Some(name))?, fingerprint.description);
    description[EXPORT] = serde_json::json!({"card": model.card.0});
    for (section, key) in sections()? {
        if let Some(stored) =
            project.derivation(model.digest, &key).await?.or(project.derivation(model.digest, &in_bf16(&key)).await?)
        {
            let stored = Bundle::<Value>::read(stored)?;
            file.include(&format!("{section}/"), stored.part(|name| Some(name))?);
            description[EXPORT][section] = serde_json::json!({"key": key, "description": stored.description});
        }
    }
    file.finish(&description)
}

/// An exported file, taken apart and checked.
pub struct Import {
    manifest: Manifest,
    file: Bytes,
    fingerprint: Fingerprint,
    card: Card,
    derivations: Vec<(String, Vec<u8>)>,
}

impl Import {
    pub fn read(bytes: Bytes) -> Result<Self> {
        Self::unexplained(bytes).map_err(|error| match error.code {
            Code::Internal => {
                Code::BadUpload.because(format!("the body is not a whole exported fingerprint ({error})"))
            }
            _ => error,
        })
    }

    fn unexplained(bytes: Bytes) -> Result<Self> {
        // Its identity is its own bytes. Under the digest that it claims, a forged one would stand in for the real model.
        let entry =
            FileEntry { name: "fingerprint.safetensors".into(), size: bytes.len() as u64, sha256: Digest::of(&bytes) };
        let mut whole = Bundle::<serde_json::Map<String, Value>>::read(bytes)?;
        whole.check_finite()?;
        let added = whole.description.remove(EXPORT).unwrap_or_default();
        let file = Bytes::from(whole.part(|name| (!name.contains('/')).then_some(name))?.finish(&whole.description)?);
        let (fingerprint, mut derivations) = (Fingerprint::read(file.clone())?, Vec::new());
        fingerprint.check()?;
        // A section made by another version, or on other prompts, is left out.
        for (section, key) in sections()?.into_iter().filter(|(section, key)| added[section]["key"] == *key) {
            let part = whole
                .part(|name| name.strip_prefix(section)?.strip_prefix('/'))?
                .finish(&added[section]["description"])?;
            match section {
                "live" => drop(LiveResponses::read(part.clone().into(), &fingerprint)?),
                _ => drop(ReferenceZones::read(part.clone().into(), fingerprint.outline(), &ProbeSet::builtin()?)?),
            }
            derivations.push((key, part));
        }
        let card = Option::<Card>::deserialize(&added["card"]).map_err(Error::internal)?.unwrap_or_default().cleaned();
        Ok(Self { manifest: Manifest::new(vec![entry]), file, fingerprint, card, derivations })
    }

    /// Adds it to the library.
    pub async fn register(self, project: &Project, name: Name) -> Result<ModelRow> {
        let digest = self.manifest.digest();
        project.keep_content(&self.manifest, serde_json::to_string(self.fingerprint.outline())?, None).await?;
        project.keep_fingerprint(digest, self.fingerprint.version(), self.file).await?;
        for (key, data) in &self.derivations {
            project.keep_derivation(digest, key, data).await?;
        }
        let card = serde_json::to_string(&self.card)?;
        let registered =
            project.register(&ModelName::Registered(name), &ModelName::Content(digest), digest, Some(true), card).await;
        if registered.is_err() {
            project.forget(digest).await?;
        }
        registered
    }
}
