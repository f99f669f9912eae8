//! Discovery: each group's subspaces and zone, with the baselines that say whether they are remarkable.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    GroupZones, Subspace, ZoneRule, ZoneSettings, energy::SiteEnergy, pca_basis, selectivity::Selectivity,
    zone::Agreement,
};
use crate::{
    datasets::Group,
    domain::{Progress, Result},
    engine::{Site, States},
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Discovery {
    pub groups: Vec<GroupDiscovery>,
    pub zone_agreement: ByRule<Agreement>,
    pub nuisance_energy: NuisanceEnergy,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ByRule<T> {
    pub leading: T,
    pub share: T,
    pub selectivity: T,
}

impl<T> ByRule<T> {
    fn new(of: impl Fn(ZoneRule) -> T) -> Self {
        Self { leading: of(ZoneRule::Leading), share: of(ZoneRule::Share), selectivity: of(ZoneRule::Selectivity) }
    }
}

/// Layers, in order.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Zone(pub Vec<usize>);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GroupDiscovery {
    pub name: String,
    /// Under the rule asked for.
    pub zone: Zone,
    pub zones: ByRule<Zone>,
    pub layers: Vec<LayerDiscovery>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LayerDiscovery {
    pub layer: usize,
    /// 0 where there is no subspace.
    pub rank: usize,
    /// k, capped at the rank.
    pub k_used: usize,
    /// All `rank` of them, largest first.
    pub eigenvalues: Vec<f64>,
    pub anchor_norm: f64,
    /// On the validation split. Null where there is no subspace.
    pub selectivity: Option<Selectivities>,
    /// Within the discovery split: what the `selectivity` rule ranks layers by.
    pub cross_validated_selectivity: Option<f64>,
    /// Why there is no subspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Selectivities {
    pub invariant: Selectivity,
    /// PCA of equal rank.
    pub pca: Selectivity,
    /// The whole space.
    pub full: Selectivity,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NuisanceEnergy {
    /// Before the first block.
    pub embedding: SiteEnergy,
    pub layers: Vec<LayerEnergy>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LayerEnergy {
    pub layer: usize,
    #[serde(flatten)]
    pub energy: SiteEnergy,
}

pub fn discover<'a>(
    groups: &[&'a Group],
    states: &States,
    settings: ZoneSettings,
    progress: &Progress,
) -> Result<(Discovery, Vec<GroupZones<'a>>)> {
    let (mut zones, mut described) = (Vec::new(), Vec::new());
    for (index, group) in groups.iter().enumerate() {
        progress.step(index, groups.len() + 1)?;
        let found = GroupZones::find(group, states, settings, settings.k, true, progress)?;
        let layers = (0..states.layers)
            .into_par_iter()
            .map(|layer| progress.check().and_then(|()| describe(&found, states, layer)));
        described.push(GroupDiscovery {
            name: group.name.clone(),
            zone: Zone(found.zone()),
            zones: ByRule::new(|rule| Zone(found.zone_by(rule))),
            layers: layers.collect::<Result<_>>()?,
        });
        zones.push(found);
    }
    let zone_agreement = ByRule::new(|rule| {
        Agreement::of(&zones.iter().map(|found| found.zone_by(rule)).collect::<Vec<_>>(), states.layers)
    });
    let nuisance_energy = nuisance_energy(&zones, states, settings, progress)?;
    Ok((Discovery { groups: described, zone_agreement, nuisance_energy }, zones))
}

fn describe(zones: &GroupZones<'_>, states: &States, layer: usize) -> Result<LayerDiscovery> {
    let (group, site, found) = (zones.group, Site::Block(layer), zones.subspaces[layer].as_ref());
    let selectivity = found.ok().map(|subspace| -> Result<_> {
        let pca = pca_basis(group, states, site, subspace.directions.ncols())?;
        let of = |basis| Selectivity::held_out(group, states, site, basis);
        Ok(Selectivities {
            invariant: of(Some(subspace.directions.as_ref())),
            pca: of(Some(pca.as_ref())),
            full: of(None),
        })
    });
    Ok(LayerDiscovery {
        layer,
        rank: found.map_or(0, Subspace::rank),
        k_used: found.map_or(0, |subspace| subspace.directions.ncols()),
        eigenvalues: found.map_or(Vec::new(), |subspace| subspace.eigenvalues.clone()),
        anchor_norm: states.matrix([&group.anchor], site).norm_l2(),
        selectivity: selectivity.transpose()?,
        cross_validated_selectivity: zones.cross_validated[layer],
        reason: found.err().map(|reason| (*reason).into()),
    })
}

fn nuisance_energy(
    zones: &[GroupZones<'_>],
    states: &States,
    settings: ZoneSettings,
    progress: &Progress,
) -> Result<NuisanceEnergy> {
    let embedded =
        zones.iter().map(|found| Subspace::of(found.group, states, Site::Embedding, settings.ridge, settings.k));
    let embedded = embedded.collect::<Result<Vec<_>>>()?;
    let embedded: Vec<_> = zones.iter().map(|found| found.group).zip(&embedded).collect();
    let layers = (0..states.layers).into_par_iter().map(|layer| {
        progress.check()?;
        let groups: Vec<_> = zones.iter().map(|found| (found.group, &found.subspaces[layer])).collect();
        Ok(LayerEnergy { layer, energy: SiteEnergy::measure(&groups, states, Site::Block(layer), settings.k)? })
    });
    Ok(NuisanceEnergy {
        embedding: SiteEnergy::measure(&embedded, states, Site::Embedding, settings.k)?,
        layers: layers.collect::<Result<_>>()?,
    })
}
