//! Finds the model that an adapter changes.

use super::{Opened, Session, resolve::Part};
use crate::domain::{Code, Digest, Error, Location, ModelName, Progress, Result};

impl Session {
    /// A `known` adapter keeps the base that it had when it was first read.
    pub(super) fn open_base(
        &self,
        (text, revision): (String, Option<String>),
        adapter: &Location,
        known: Option<Digest>,
        progress: &Progress,
    ) -> Result<Opened> {
        let shown: String = text.chars().filter(|c| !c.is_control()).take(200).collect();
        let explain = |error: Error| match error.code {
            _ if error.stops_the_job() => error,
            Code::HubNotFound | Code::HubGated | Code::HubUnavailable | Code::ModelNotFound => {
                error.code.because(format!("the adapter's base {shown}: {error}; or register the base under that name"))
            }
            _ => error.about(format!("the adapter's base {shown}")),
        };
        let name =
            known.map_or_else(|| self.base_name(&text, revision, adapter), |digest| Ok(ModelName::Content(digest)));
        name.and_then(|name| self.open_as(&name, Part::Base, progress)).map_err(explain)
    }

    /// A registered name, or else a folder under the roots, or else a Hub id. The text comes from the
    /// checkpoint, so it reaches only what the caller could have named.
    fn base_name(&self, text: &str, revision: Option<String>, adapter: &Location) -> Result<ModelName> {
        if let Ok(name) = text.parse()
            && self.remembered(async |project| project.model(text).await)?.is_some()
        {
            return Ok(ModelName::Registered(name));
        }
        let beside = if let Location::Folder(folder) = adapter {
            vec![folder.join(text), folder.join("..").join(text)]
        } else {
            Vec::new()
        };
        if let Some(folder) = beside.into_iter().chain([text.into()]).find_map(|path| self.roots().resolve(&path).ok())
        {
            return Ok(ModelName::File(folder));
        }
        // The oldest Hub models are also known by names with no owner.
        let owner = if text == "distilgpt2" {
            "distilbert/"
        } else if text.starts_with("gpt2") && !text.contains('/') {
            "openai-community/"
        } else {
            ""
        };
        let id =
            revision.map_or_else(|| format!("hf:{owner}{text}"), |revision| format!("hf:{owner}{text}@{revision}"));
        id.parse().map_err(|_| {
            Code::ModelNotFound.because("it is no registered name, folder under the model roots or Hub id")
        })
    }
}
