//! Model families as data: what each calls its config fields and tensors. The data is in `families.toml`.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;
use serde_json::{Map, Value};

/// What a tensor does, in one vocabulary for every family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Embedding,
    PositionEmbedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    AttentionOutputNorm,
    /// JetMoE's attention has experts too, for its queries and its output.
    AttentionRouter,
    ExpertQuery,
    ExpertOutput,
    AttentionBias,
    MlpNorm,
    /// These three are the MLP that every token passes through: the only one, or the shared expert.
    Gate,
    Up,
    Down,
    /// Its sigmoid scales the shared expert.
    SharedGate,
    Router,
    ExpertGate,
    ExpertUp,
    ExpertDown,
    MlpBias,
    MlpOutputNorm,
    FinalNorm,
    Head,
}

impl Role {
    pub(super) fn is_norm(self) -> bool {
        use Role::*;
        matches!(self, AttentionNorm | QueryNorm | KeyNorm | AttentionOutputNorm | MlpNorm | MlpOutputNorm | FinalNorm)
    }

    pub(super) fn is_expert(self) -> bool {
        matches!(self, Self::ExpertQuery | Self::ExpertOutput | Self::ExpertGate | Self::ExpertUp | Self::ExpertDown)
    }

    pub(super) fn is_in_block(self) -> bool {
        !matches!(self, Self::Embedding | Self::PositionEmbedding | Self::FinalNorm | Self::Head)
    }
}

/// Entries that only lend their tensors' names.
const NOT_FAMILIES: [&str; 2] = ["routed", "gguf"];

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Family {
    #[serde(skip)]
    pub name: String,
    like: Option<String>,
    names: Vec<String>,
    gguf: Vec<String>,
    pub aliases: BTreeMap<String, String>,
    pub defaults: Map<String, Value>,
    pub optional: Vec<String>,
    pub fixed: Map<String, Value>,
    pub requires: Map<String, Value>,
    tensors: BTreeMap<String, String>,
    /// Each name that a tensor may have, with the roles that lie in it.
    #[serde(skip)]
    pub layout: Vec<(Vec<Role>, String)>,
}

static FAMILIES: LazyLock<BTreeMap<String, Family>> = LazyLock::new(|| {
    let written: BTreeMap<String, Family> =
        toml::from_str(include_str!("families.toml")).expect("families.toml is part of the program");
    written.keys().map(|name| (name.clone(), inherit(name, &written))).collect()
});

fn inherit(name: &str, written: &BTreeMap<String, Family>) -> Family {
    let own = written[name].clone();
    let mut family = own.like.as_ref().map_or_else(Family::default, |like| inherit(like, written));
    family.aliases.extend(own.aliases);
    family.defaults.extend(own.defaults);
    family.fixed.extend(own.fixed);
    family.tensors.extend(own.tensors);
    let layout = family.tensors.iter().flat_map(|(roles, names)| {
        let roles: Vec<Role> = roles.split(' ').map(|role| role.parse().expect("families.toml names a role")).collect();
        names.split_whitespace().map(move |name| (roles.clone(), name.to_owned()))
    });
    let (name, layout) = (name.to_owned(), layout.collect());
    Family { name, layout, names: own.names, gguf: own.gguf, optional: own.optional, requires: own.requires, ..family }
}

impl Family {
    fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.values().filter(|family| !NOT_FAMILIES.contains(&family.name.as_str()))
    }

    pub fn named(model_type: &str) -> Option<&'static Self> {
        Self::all().find(|family| family.name == model_type || family.names.iter().any(|name| name == model_type))
    }

    pub fn of_gguf(architecture: &str) -> Option<&'static Self> {
        Self::all().find(|family| family.gguf.iter().any(|name| name == architecture))
    }

    /// The names that a GGUF gives to any family's tensors.
    pub fn gguf_names() -> &'static Self {
        &FAMILIES["gguf"]
    }

    pub fn has(&self, role: Role) -> bool {
        self.layout.iter().any(|(roles, _)| roles.contains(&role))
    }
}
