//! How a project's references are related, by their cards and by the attributions that have been run on them.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::RegisteredModel;
use crate::{
    domain::{Digest, ModelName, Result},
    store::{Descent, Page, Project},
};

#[derive(Serialize, ToSchema)]
pub struct FamilyTree {
    models: Vec<Relative>,
    /// They hold no cycle.
    links: Vec<FamilyLink>,
}

#[derive(Serialize, ToSchema)]
struct Relative {
    name: ModelName,
    digest: Digest,
    family: String,
    parameters: u64,
    license: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum LinkEvidence {
    /// An attribution of the child found the parent.
    Measured,
    /// Only the child's card says so.
    Declared,
}

#[derive(Serialize, ToSchema)]
struct FamilyLink {
    child: ModelName,
    parent: ModelName,
    evidence: LinkEvidence,
    relation: Option<String>,
    /// The attribution.
    job: Option<Uuid>,
}

fn reaches(parents: &HashMap<usize, Vec<usize>>, from: usize, to: usize) -> bool {
    let (mut open, mut seen) = (vec![from], HashSet::new());
    while let Some(next) = open.pop().filter(|_| !seen.contains(&to)) {
        if seen.insert(next) {
            open.extend(parents.get(&next).into_iter().flatten());
        }
    }
    seen.contains(&to)
}

/// A match shows no direction, so two relatives each find the other. The link that is kept is the one that
/// a card declares, or else has the parent that is older on the Hub, larger, or registered first.
fn links(models: &[RegisteredModel], descents: &[Descent]) -> Vec<FamilyLink> {
    let places: HashMap<_, _> =
        models.iter().enumerate().map(|(place, model)| (model.digest.to_string(), place)).collect();
    let mut all: HashMap<(usize, usize), (bool, Option<&Descent>)> = HashMap::new();
    for (child, base) in models
        .iter()
        .enumerate()
        .flat_map(|(child, model)| model.card.base_models.iter().map(move |base| (child, base)))
    {
        let parent = models.iter().position(|model| model.name.goes_by(base) || model.source.goes_by(base));
        all.extend(parent.map(|parent| ((child, parent), (true, None))));
    }
    for (descent, parent) in
        descents.iter().flat_map(|descent| descent.parents.iter().map(move |parent| (descent, parent)))
    {
        if let (Some(&child), Some(&parent)) = (places.get(&descent.digest), places.get(parent)) {
            all.entry((child, parent)).or_default().1 = Some(descent);
        }
    }
    let doubts = |&((child, parent), (declared, _)): &((usize, usize), (bool, _))| {
        let [ours, theirs] = [&models[child], &models[parent]];
        let younger =
            theirs.card.dates.created_at.zip(ours.card.dates.created_at).is_some_and(|(theirs, ours)| theirs > ours);
        (!declared, younger, theirs.outline.parameters < ours.outline.parameters, parent > child, child, parent)
    };
    let (mut parents, mut kept) = (HashMap::new(), Vec::new());
    for ((child, parent), (_, found)) in all.into_iter().sorted_by_key(doubts) {
        if !reaches(&parents, parent, child) {
            parents.entry(child).or_insert_with(Vec::new).push(parent);
            let evidence = if found.is_some() { LinkEvidence::Measured } else { LinkEvidence::Declared };
            let (relation, job) = found.map(|found| (found.relation.clone(), found.job_id)).unzip();
            kept.push(FamilyLink {
                child: models[child].name.clone(),
                parent: models[parent].name.clone(),
                evidence,
                relation,
                job,
            });
        }
    }
    kept
}

impl FamilyTree {
    pub async fn of(project: &Project) -> Result<Self> {
        let (rows, descents) =
            tokio::try_join!(project.models(Some(true), Page { after: None, limit: i64::MAX }), project.descents())?;
        let models: Vec<RegisteredModel> =
            rows.into_iter().rev().unique_by(|row| row.digest).map(TryFrom::try_from).try_collect()?;
        let links = links(&models, &descents);
        let relative = |RegisteredModel { name, digest, outline, card, .. }| Relative {
            name,
            digest,
            family: outline.family,
            parameters: outline.parameters,
            license: card.license,
        };
        Ok(Self { links, models: models.into_iter().map(relative).collect() })
    }
}
