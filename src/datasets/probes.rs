//! A probe set: groups of prompts that keep or change an anchor's meaning.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Dataset, DatasetKind, NamedFile, only_file, probe_file};
use crate::domain::{Result, ensure, fail};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProbeSet {
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = ProbeGroup)]
pub struct Group {
    pub name: String,
    pub anchor: String,
    /// The prompts from which subspaces are found.
    pub discovery: Variants,
    /// The prompts on which they are tested.
    pub validation: Variants,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Variants {
    pub preserving: Vec<String>,
    pub changing: Vec<String>,
    /// One for each changing prompt.
    pub difficulty: Vec<Option<Difficulty>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Difficulty {
    /// A small change within the topic.
    Easy,
    /// Another topic.
    Hard,
}

impl Variants {
    pub fn prompts(&self) -> impl Iterator<Item = &str> {
        self.preserving.iter().chain(&self.changing).map(String::as_str)
    }

    pub fn changing_of(&self, difficulty: Difficulty) -> Vec<&str> {
        let marked = self.changing.iter().zip(&self.difficulty);
        marked.filter(|(_, mark)| **mark == Some(difficulty)).map(|(prompt, _)| prompt.as_str()).collect()
    }
}

impl Group {
    pub fn prompts(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.anchor.as_str()).chain(self.discovery.prompts()).chain(self.validation.prompts())
    }
}

impl ProbeSet {
    /// The named groups, in the order asked for, or else all.
    pub fn select(&self, names: Option<&[String]>) -> Result<Vec<&Group>> {
        let Some(names) = names else { return Ok(self.groups.iter().collect()) };
        ensure!(!names.is_empty(), InvalidRequest, "groups is empty; leave it out to use every group");
        names.iter().unique().map(|name| self.group(name)).collect()
    }

    pub fn group(&self, name: &str) -> Result<&Group> {
        let Some(group) = self.groups.iter().find(|group| group.name == name) else {
            let known = self.groups.iter().take(20).map(|group| &group.name).join(", ");
            fail!(InvalidRequest, "the probe set has no group {name:?}; its groups are {known}")
        };
        Ok(group)
    }
}

impl Dataset for ProbeSet {
    const KIND: DatasetKind = DatasetKind::ProbeSet;

    fn parse(files: &[NamedFile]) -> Result<Self> {
        probe_file::parse(&only_file(files, Self::KIND)?.text()?)
    }

    fn builtin() -> Result<Self> {
        probe_file::parse(include_str!("../../assets/probes.json"))
    }

    fn summary(&self) -> serde_json::Value {
        let names = self.groups.iter().map(|group| &group.name).collect_vec();
        serde_json::json!({"groups": names, "prompts": self.groups.iter().flat_map(Group::prompts).count()})
    }
}
