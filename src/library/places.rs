//! The folders and caches that a project's jobs may read, so that none shows what another project has.

use std::{path::PathBuf, sync::Arc};

use super::Session;
use crate::{
    checkpoint::{
        folder::Roots,
        hub::{Hub, HubSettings},
    },
    domain::{HubRepo, Result},
    store::Local,
};

impl Session {
    pub(super) fn roots(&self) -> Roots {
        if self.project.as_ref().is_none_or(|project| project.model_roots) {
            self.library.roots.clone()
        } else {
            Roots::default()
        }
    }

    /// A download that is over at once would show that another project had asked for the model, so each
    /// has a cache of its own. Offline nobody downloads, and all read what the operator has put there.
    pub(super) fn hub(&self, repo: &HubRepo) -> Result<Arc<Hub>> {
        let library = &self.library;
        let shared = |project: &&crate::store::Project| {
            library.hub_settings.offline || (project.is_default() && library.shares_hub_cache)
        };
        let Some(project) = self.project.as_ref().filter(|project| !shared(project)) else {
            return Ok(library.hub.clone());
        };
        let own = project.blobs.cache.hold(&format!("{}/hub/{}/{}", project.id, repo.owner, repo.name))?;
        let settings = HubSettings { cache: Some(self.keep_local(own)), ..library.hub_settings.clone() };
        Ok(Arc::new(Hub::new(settings, library.runtime.clone())))
    }

    /// Keeps a file in the cache until the job ends.
    pub(super) fn keep_local(&self, local: Local) -> PathBuf {
        let path = local.path.clone();
        self.notes().locals.push(local);
        path
    }
}
