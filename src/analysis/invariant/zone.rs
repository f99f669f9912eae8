//! A group's subspace at every layer, and the layers that make its zone.

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use statrs::distribution::{Discrete, Hypergeometric};
use utoipa::ToSchema;

use super::{
    selectivity::cross_validated,
    subspace::{Found, Subspace},
};
use crate::{
    analysis::statistics::mean,
    datasets::{Group, ProbeSet},
    domain::{Progress, Result, ensure},
    engine::{Site, States},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ZoneRule {
    /// The largest first eigenvalue.
    #[default]
    Leading,
    /// The largest share of the first eigenvalue in their sum.
    Share,
    /// The best selectivity under cross-validation within the discovery split.
    Selectivity,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ZoneSettings {
    pub k: usize,
    pub ridge: f64,
    pub zone_size: usize,
    pub zone_rule: ZoneRule,
}

impl Default for ZoneSettings {
    fn default() -> Self {
        Self { k: 32, ridge: 1e-4, zone_size: 4, zone_rule: ZoneRule::Leading }
    }
}

impl ZoneSettings {
    pub fn new(
        k: Option<usize>,
        ridge: Option<f64>,
        zone_size: Option<usize>,
        zone_rule: Option<ZoneRule>,
    ) -> Result<Self> {
        let usual = Self::default();
        let (k, ridge, zone_size) =
            (k.unwrap_or(usual.k), ridge.unwrap_or(usual.ridge), zone_size.unwrap_or(usual.zone_size));
        ensure!(k >= 1, InvalidRequest, "k must be at least 1");
        ensure!((1e-8..=1e8).contains(&ridge), InvalidRequest, "ridge must lie between 1e-8 and 1e8");
        ensure!(zone_size >= 1, InvalidRequest, "zone_size must be at least 1");
        Ok(Self { k, ridge, zone_size, zone_rule: zone_rule.unwrap_or_default() })
    }

    /// The groups with these names, or all. One that is too small for the rule is refused before any model is run.
    pub fn groups<'a>(&self, set: &'a ProbeSet, names: Option<&[String]>) -> Result<Vec<&'a Group>> {
        let groups = set.select(names)?;
        for group in groups.iter().filter(|_| self.zone_rule == ZoneRule::Selectivity) {
            ensure!(
                group.discovery.preserving.len().min(group.discovery.changing.len()) >= 3,
                InvalidRequest,
                "group {:?} is too small for the selectivity rule, which needs 3 preserving and 3 changing prompts for discovery",
                group.name
            );
        }
        Ok(groups)
    }
}

pub struct GroupZones<'a> {
    pub group: &'a Group,
    /// By layer.
    pub subspaces: Vec<Found>,
    /// By layer, if it was asked for.
    pub cross_validated: Vec<Option<f64>>,
    settings: ZoneSettings,
}

impl<'a> GroupZones<'a> {
    /// Keeps up to `keep` directions a layer. `every_rule` also scores the rules that the settings do not name.
    pub fn find(
        group: &'a Group,
        states: &States,
        settings: ZoneSettings,
        keep: usize,
        every_rule: bool,
        progress: &Progress,
    ) -> Result<Self> {
        let validate = every_rule || settings.zone_rule == ZoneRule::Selectivity;
        let layers = (0..states.layers).into_par_iter().map(|layer| {
            progress.check()?;
            let site = Site::Block(layer);
            let score = if validate { cross_validated(group, states, site, settings.ridge, settings.k)? } else { None };
            Ok((Subspace::of(group, states, site, settings.ridge, keep)?, score))
        });
        let (subspaces, cross_validated) = layers.collect::<Result<Vec<_>>>()?.into_iter().unzip();
        Ok(Self { group, subspaces, cross_validated, settings })
    }

    /// The best layers under a rule, in layer order.
    pub fn zone_by(&self, rule: ZoneRule) -> Vec<usize> {
        let scored = self.subspaces.iter().enumerate().filter_map(|(layer, found)| {
            let values = &found.as_ref().ok()?.eigenvalues;
            let score = match rule {
                ZoneRule::Leading => values[0],
                ZoneRule::Share => values[0] / values.iter().sum::<f64>(),
                ZoneRule::Selectivity => self.cross_validated[layer]?,
            };
            Some((layer, score))
        });
        scored
            .sorted_by(|a, b| b.1.total_cmp(&a.1))
            .take(self.settings.zone_size)
            .map(|(layer, _)| layer)
            .sorted()
            .collect()
    }

    pub fn zone(&self) -> Vec<usize> {
        self.zone_by(self.settings.zone_rule)
    }

    /// The zone's layers with their subspaces.
    pub fn zone_subspaces(&self) -> Vec<(usize, &Subspace)> {
        self.zone().into_iter().filter_map(|layer| Some((layer, self.subspaces[layer].as_ref().ok()?))).collect()
    }
}

/// How far the groups' zones agree.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Agreement {
    /// Shared layers over all layers of two zones, averaged over pairs of groups. Null for one group.
    pub jaccard: Option<f64>,
    /// The same for zones drawn at random.
    pub chance: Option<f64>,
    /// For each layer, how many groups' zones hold it.
    pub groups_by_layer: Vec<usize>,
}

impl Agreement {
    pub fn of(zones: &[Vec<usize>], layers: usize) -> Self {
        let pairs = zones.iter().filter(|zone| !zone.is_empty()).array_combinations::<2>().collect_vec();
        let jaccard = |[a, b]: [&Vec<usize>; 2], shared: usize| shared as f64 / (a.len() + b.len() - shared) as f64;
        let by_chance = |[a, b]: [&Vec<usize>; 2]| {
            let overlap = Hypergeometric::new(layers as u64, a.len() as u64, b.len() as u64).ok()?;
            Some((0..=a.len().min(b.len())).map(|shared| overlap.pmf(shared as u64) * jaccard([a, b], shared)).sum())
        };
        Self {
            jaccard: mean(
                pairs.iter().map(|&[a, b]| jaccard([a, b], a.iter().filter(|layer| b.contains(layer)).count())),
            ),
            chance: mean(pairs.iter().filter_map(|&pair| by_chance(pair))),
            groups_by_layer: (0..layers)
                .map(|layer| zones.iter().filter(|zone| zone.contains(&layer)).count())
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agreement_stands_beside_its_chance_level() {
        // Two of four layers: random zones share 0, 1 or 2 with chances 1/6, 4/6 and 1/6.
        let agreement = Agreement::of(&[vec![0, 1], vec![1, 2]], 4);
        assert!((agreement.jaccard.unwrap() - 1.0 / 3.0).abs() < 1e-12);
        assert!((agreement.chance.unwrap() - (4.0 / 18.0 + 1.0 / 6.0)).abs() < 1e-12);
        assert_eq!(agreement.groups_by_layer, [1, 2, 1, 0]);
    }
}
