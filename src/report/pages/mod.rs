//! One report for each kind of job. All that it shows is in the job's row, so it outlives the models.

mod attribution;
mod comparison;
mod discovery;
mod model;
mod projection;
mod spectral;
mod spectral_trials;
mod sweep;

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use super::{Document, wording::words};
use crate::domain::{JobKind, Result};

/// A job that succeeded.
pub struct Subject {
    pub id: Uuid,
    pub kind: JobKind,
    pub label: Option<String>,
    pub finished_at: Option<DateTime<Utc>>,
    /// JSON, as is `result`.
    pub request: String,
    pub result: String,
    /// Names that the reader knows better than the server's.
    pub shown: HashMap<String, String>,
}

impl Subject {
    fn show(&self, model: impl ToString) -> String {
        let name = model.to_string();
        self.shown.get(&name).cloned().unwrap_or(name)
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Document {
    pub fn of(subject: &Subject) -> Result<Self> {
        let result: Value = serde_json::from_str(&subject.result)?;
        let model = subject.show(text(&result["reproduce"]["models"][0]["model"]));
        let typed = match subject.kind {
            JobKind::Model => model::Registered::deserialize(&result).map(model::page),
            JobKind::Attribution => Deserialize::deserialize(&result).map(|found| attribution::page(&found, subject)),
            JobKind::Discovery => Deserialize::deserialize(&result).map(|found| discovery::page(&found, &model)),
            JobKind::Sweep => Deserialize::deserialize(&result).map(|found| sweep::page(&found, &model)),
            JobKind::Projection => Deserialize::deserialize(&result).map(|found| projection::page(&found)),
            JobKind::Spectral => Deserialize::deserialize(&result).map(|found| spectral::page(&found, &model)),
            JobKind::Comparison => Deserialize::deserialize(&result).map(|found| comparison::page(&found)),
        };
        let mut document = typed.unwrap_or_else(|error| outline(&result, &error));
        let finished = subject.finished_at.map(|time| time.format("%-d %B %Y, %H:%M UTC").to_string());
        document.about = [Some(format!("Forebear {} report", subject.kind)), subject.label.clone(), finished]
            .into_iter()
            .flatten()
            .join(" · ");
        document.add_reproduction(subject, &result["reproduce"]);
        Ok(document)
    }

    fn add_reproduction(&mut self, subject: &Subject, record: &Value) {
        let all = |name: &str| record[name].as_array().into_iter().flatten();
        let models = all("models").map(|model| {
            let commit = model["commit"].as_str().map(|commit| format!(" at commit {commit}")).unwrap_or_default();
            ["model".into(), subject.show(text(&model["model"])) + &commit, text(&model["digest"])]
        });
        let sets = all("datasets").map(|set| [words(text(&set["kind"])), text(&set["name"]), text(&set["digest"])]);
        let named = [
            ("settings", "Settings"),
            ("sampling_seed", "Hash of the sampling seed"),
            ("device", "Device"),
            ("precision", "Precision"),
            ("method_version", "Method version"),
            ("forebear_version", "Forebear version"),
        ];
        let given = named
            .into_iter()
            .filter(|(key, _)| !record[key].is_null())
            .map(|(key, name)| [name.into(), text(&record[key])]);
        let mut request: Value = serde_json::from_str(&subject.request).unwrap_or_default();
        request.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, field| !field.is_null()));
        let request = Some(request.to_string()).filter(|text| text.len() <= 4000);
        let job = [
            ["Job".into(), subject.id.to_string()],
            ["Request".into(), request.unwrap_or_else(|| "Too long to show; the job has it whole.".into())],
        ];
        self.section("What reproduces it")
            .text("A digest is a hash of the files' content, so anyone who has them can check that these are the ones.")
            .table("Inputs", ["Kind", "Name", "Digest"], models.chain(sets))
            .table("The run", ["What", "Value"], job.into_iter().chain(given));
    }
}

/// For a result that lacks what today's page draws.
fn outline(result: &Value, cause: &serde_json::Error) -> Document {
    let mut document = Document::new("A result that this version of Forebear cannot draw");
    document.finding.push(format!(
        "It was probably made by an earlier one ({cause}). Its JSON is whole, and its headlines are below."
    ));
    let simple = result.as_object().into_iter().flatten().filter(|(_, value)| value.is_string() || value.is_number());
    document.section("The result").table(
        "Headlines",
        ["Field", "Value"],
        simple.map(|(name, value)| [words(name), text(value)]),
    );
    document
}
