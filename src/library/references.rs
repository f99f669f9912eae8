//! A reference as an attribution needs it: its fingerprint, and what it declares of itself.

use std::sync::Arc;

use bytes::Bytes;

use super::{ModelRecord, Opened, Session};
use crate::{
    analysis::attribution::{FINGERPRINT_VERSION, Fingerprint},
    checkpoint::Card,
    domain::{Digest, ModelName, Progress, Result},
};

#[derive(Clone)]
pub struct Reference {
    pub name: ModelName,
    pub digest: Digest,
    pub fingerprint: Arc<Fingerprint>,
    /// What it was registered from.
    pub source: Option<ModelName>,
    pub card: Card,
}

impl Session {
    /// A stored fingerprint stands without its model, so a registered reference's files are read only
    /// to bring an older one up to date. If they are gone, the older one serves.
    pub(super) fn read_reference(&self, name: &ModelName, progress: &Progress) -> Result<Reference> {
        let known = self.reference_digest(name)?;
        let stored = known.map(|digest| self.stored_fingerprint(digest)).transpose()?.flatten();
        let is_imported = |fingerprint: &Fingerprint| Some(fingerprint.model()) != known;
        if stored.as_ref().is_none_or(|stored| stored.version() < FINGERPRINT_VERSION && !is_imported(stored)) {
            let made = self.open_reference(name, &progress.span(0.0, 0.7)).and_then(|opened| {
                let ((source, card), fingerprint) =
                    (self.declared(&opened)?, self.fingerprint(&opened, &progress.span(0.7, 1.0))?);
                Ok(Reference { name: name.clone(), digest: opened.digest, fingerprint, source, card })
            });
            if stored.is_none() || !made.as_ref().is_err_and(|error| !error.stops_the_job()) {
                return made;
            }
        }
        let (digest, fingerprint) =
            known.zip(stored).ok_or_else(|| crate::domain::Error::internal("a fingerprint was lost"))?;
        self.record(ModelRecord { model: name.clone(), digest, commit: None, outline: fingerprint.outline().clone() });
        let (source, card) = self.registration(name, digest)?.unzip();
        Ok(Reference { name: name.clone(), digest, fingerprint, source, card: card.unwrap_or_default() })
    }

    fn registration(&self, name: &ModelName, digest: Digest) -> Result<Option<(ModelName, Card)>> {
        let row = self.remembered(async |project| project.registration(name, digest).await)?;
        row.map(|(source, card)| Ok((source, serde_json::from_str(&card)?))).transpose()
    }

    /// The card that came with the files. For a model named by its content, that of its registration, with its source.
    pub fn declared(&self, opened: &Opened) -> Result<(Option<ModelName>, Card)> {
        let dates = self.notes().dates.get(&opened.name).copied().unwrap_or_default();
        let registered = if opened.by_content { self.registration(&opened.name, opened.digest)? } else { None };
        let (source, card) = registered.unzip();
        Ok((
            source,
            card.filter(|card| *card != Card::default()).unwrap_or_else(|| Card { dates, ..opened.checkpoint.card() }),
        ))
    }

    /// The newest that is stored.
    fn stored_fingerprint(&self, digest: Digest) -> Result<Option<Arc<Fingerprint>>> {
        self.seed()?;
        let Some(file) = self.remembered(async |project| project.fingerprint(digest).await)? else { return Ok(None) };
        let path = self.keep_local(file);
        let open = || Fingerprint::open(path.clone()).map(Arc::new);
        self.library.fingerprints.get_or_insert_with(&path, open).map(Some)
    }

    pub fn fingerprint(&self, opened: &Opened, progress: &Progress) -> Result<Arc<Fingerprint>> {
        if let Some(stored) =
            self.stored_fingerprint(opened.digest)?.filter(|stored| stored.version() == FINGERPRINT_VERSION)
        {
            return Ok(stored);
        }
        let progress = progress.named(format!("fingerprinting {}", opened.name));
        let computed = Fingerprint::compute(&opened.checkpoint, opened.digest, self.seed()?, &progress);
        let file = Bytes::from(computed.map_err(|error| error.about(&opened.name))?);
        opened.checkpoint.files().check_unchanged()?;
        self.remembered(async |project| {
            project.keep_fingerprint(opened.digest, FINGERPRINT_VERSION, file.clone()).await
        })?;
        self.stored_fingerprint(opened.digest)?.map_or_else(|| Fingerprint::read(file).map(Arc::new), Ok)
    }
}
