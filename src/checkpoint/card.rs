//! What a model declares of itself: in its card's front matter, an adapter's config or a GGUF's metadata.

use chrono::{DateTime, Utc};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{ModelFiles, adapter::AdapterConfig, container::Metadata};

/// Real front matter reaches 100 KB, with its tables of results.
const MAX_FRONT_MATTER: u64 = 1 << 20;
const MAX_BASES: usize = 32;

/// Nothing here is verified, and none of it is part of the model's identity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Card {
    pub license: Option<String>,
    pub base_models: Vec<String>,
    #[serde(flatten)]
    pub dates: HubDates,
}

/// Known for a model that was named by a branch or tag while the Hub could be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HubDates {
    /// When the repository was made. The Hub knows it from March 2022 on.
    pub created_at: Option<DateTime<Utc>>,
    /// The date of the commit that was read.
    pub modified_at: Option<DateTime<Utc>>,
}

/// The YAML between the first two lines of `---`, or null.
fn front_matter(files: &ModelFiles) -> Option<Value> {
    let file = files.card.as_ref()?;
    let bytes = file.read(0, file.size().min(MAX_FRONT_MATTER) as usize).ok()?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let mut lines = text.trim_start().lines().flat_map(|line| line.split('\r'));
    lines.next().filter(|first| first.trim() == "---")?;
    serde_saphyr::from_str(&lines.take_while(|line| line.trim_end() != "---").join("\n")).ok()
}

/// One text or a list of them.
fn texts(value: &Value) -> impl Iterator<Item = String> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
        .filter_map(Value::as_str)
        .filter_map(short_line)
}

fn short_line(text: &str) -> Option<String> {
    Some(text.trim().chars().filter(|c| !c.is_control()).take(200).collect::<String>()).filter(|text| !text.is_empty())
}

impl Card {
    /// For a card that came from elsewhere, the limits of one that is read here.
    pub fn cleaned(self) -> Self {
        let base_models = self.base_models.iter().filter_map(|id| short_line(id)).take(MAX_BASES).collect();
        Self { license: self.license.as_deref().and_then(short_line), base_models, ..self }
    }

    /// A card that cannot be read declares nothing.
    pub(super) fn read(files: &ModelFiles, metadata: Option<&Metadata>) -> Self {
        let card = front_matter(files).unwrap_or_default();
        let general =
            |key: &str| metadata.map_or(Value::Null, |metadata| metadata.get(&format!("general.{key}")).clone());
        let license = |kind: &Value, name: &Value| {
            let kinds =
                texts(kind).take(4).map(|kind| if kind == "other" { texts(name).next().unwrap_or(kind) } else { kind });
            Some(kinds.collect_vec().join(", ")).filter(|license| !license.is_empty())
        };
        let adapted = AdapterConfig::read(files)
            .ok()
            .and_then(|config| config.base_model_name_or_path)
            .filter(|name| !name.starts_with(['.', '/']));
        let in_gguf = (0..MAX_BASES).map(|index| general(&format!("base_model.{index}.repo_url")));
        let declared = [card["base_model"].clone(), adapted.into()].into_iter().chain(in_gguf).collect_vec();
        let ids = declared.iter().flat_map(texts).map(|id| id.trim_start_matches("https://huggingface.co/").to_owned());
        Self {
            license: license(&card["license"], &card["license_name"])
                .or_else(|| license(&general("license"), &general("license.name"))),
            base_models: ids.unique().take(MAX_BASES).collect(),
            dates: HubDates::default(),
        }
    }
}
