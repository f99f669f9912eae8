//! A discovery's subspaces as a file, and new text placed in them.

use bytes::Bytes;
use faer::Mat;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{GroupZones, ZoneSettings};
use crate::{
    analysis::{
        bundle::{Bundle, BundleWriter},
        statistics::{mean, ratio},
    },
    domain::{Digest, Result, Rows, ensure, fail},
    engine::{Site, States},
};

/// The artifact's name.
pub const SUBSPACES: &str = "subspaces.safetensors";

/// The most coordinates that one projection may return.
const MAX_COORDINATES: usize = 5_000_000;

#[derive(Serialize, Deserialize)]
pub struct Description {
    version: u32,
    pub model: Digest,
    settings: ZoneSettings,
    layers: usize,
    groups: Vec<StoredGroup>,
}

#[derive(Serialize, Deserialize)]
struct StoredGroup {
    name: String,
    zone: Vec<usize>,
    /// By layer.
    yardsticks: Vec<Option<Yardstick>>,
}

/// The mean distance from the anchor, inside the subspace, of the group's own held-out prompts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Yardstick {
    pub preserving: f64,
    pub changing: f64,
}

/// Writes `GROUP/LAYER/basis` (k x d, a row a direction), `/eigenvalues` and `/anchor` (1 x d).
pub fn write(model: Digest, zones: &[GroupZones<'_>], states: &States, settings: ZoneSettings) -> Result<Vec<u8>> {
    let mut file = BundleWriter::default();
    let mut groups = Vec::new();
    for found in zones {
        let group = found.group;
        let yardsticks = found.subspaces.iter().enumerate().map(|(layer, subspace)| {
            let (subspace, site, stem) =
                (subspace.as_ref().ok()?, Site::Block(layer), format!("{}/{layer}", group.name));
            file.matrix(format!("{stem}/basis"), &Rows::from_f64(subspace.directions.transpose()));
            file.doubles(format!("{stem}/eigenvalues"), vec![subspace.rank()], &subspace.eigenvalues);
            file.matrix(format!("{stem}/anchor"), &Rows::from_f64(states.matrix([&group.anchor], site).as_ref()));
            let distance = |prompts: &[String]| {
                mean(
                    (states.shifts(&group.anchor, prompts, site) * &subspace.directions)
                        .row_iter()
                        .map(|row| row.norm_l2()),
                )
            };
            Some(Yardstick {
                preserving: distance(&group.validation.preserving)?,
                changing: distance(&group.validation.changing)?,
            })
        });
        groups.push(StoredGroup { name: group.name.clone(), zone: found.zone(), yardsticks: yardsticks.collect() });
    }
    file.finish(&Description { version: 1, model, settings, layers: states.layers, groups })
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Projection {
    pub texts: Vec<String>,
    pub groups: Vec<GroupProjection>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GroupProjection {
    pub name: String,
    pub layers: Vec<LayerProjection>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LayerProjection {
    pub layer: usize,
    /// `Uᵀz` of the group's anchor.
    pub anchor: Vec<f64>,
    pub typical_distance: Yardstick,
    /// What `invariant_share` is for a step in a random direction: k / d.
    pub chance_share: f64,
    /// One for each text.
    pub points: Vec<Placement>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Placement {
    /// `Uᵀz`.
    pub coordinates: Vec<f64>,
    /// `‖Uᵀ(z - z_anchor)‖`.
    pub distance: f64,
    /// The share of `‖z - z_anchor‖²` inside the subspace. Null for the anchor itself.
    pub invariant_share: Option<f64>,
}

pub struct StoredSubspaces(Bundle<Description>);

/// A group of the file, and the layers to project at.
pub struct Target<'a> {
    group: &'a StoredGroup,
    pub layers: Vec<usize>,
}

impl StoredSubspaces {
    pub fn read(bytes: Bytes) -> Result<Self> {
        Bundle::read(bytes).map(Self)
    }

    pub fn model(&self) -> Digest {
        self.0.description.model
    }

    /// By default every group, each at the layers of its zone.
    pub fn targets(
        &self,
        groups: Option<&[String]>,
        layers: Option<&[usize]>,
        texts: usize,
    ) -> Result<Vec<Target<'_>>> {
        let stored = &self.0.description;
        if let Some(name) =
            groups.into_iter().flatten().find(|name| stored.groups.iter().all(|group| group.name != **name))
        {
            fail!(InvalidRequest, "the discovery has no group {name:?}");
        }
        if let Some(layer) = layers.into_iter().flatten().find(|&&layer| layer >= stored.layers) {
            fail!(InvalidRequest, "there is no layer {layer}; the model has layers 0 to {}", stored.layers - 1);
        }
        let chosen = stored.groups.iter().filter(|group| groups.is_none_or(|names| names.contains(&group.name)));
        let targets: Vec<_> =
            chosen.map(|group| Target { group, layers: layers.unwrap_or(&group.zone).to_vec() }).collect();
        let mut coordinates = 0;
        for (target, &layer) in targets.iter().flat_map(|target| target.layers.iter().map(move |layer| (target, layer)))
        {
            let name = &target.group.name;
            ensure!(
                target.group.yardsticks[layer].is_some(),
                InvalidRequest,
                "group {name:?} has no subspace at layer {layer}"
            );
            coordinates += texts * self.0.doubles(&format!("{name}/{layer}/eigenvalues"))?.len().min(stored.settings.k);
        }
        ensure!(coordinates > 0, InvalidRequest, "there is nothing to project: no text, group or layer is left");
        ensure!(
            coordinates <= MAX_COORDINATES,
            TooLarge,
            "that is {coordinates} coordinates, and the limit is {MAX_COORDINATES}; ask for fewer texts, groups or layers"
        );
        Ok(targets)
    }

    pub fn project(&self, targets: &[Target<'_>], texts: &[String], states: &States) -> Result<Projection> {
        let groups = targets.iter().map(|target| {
            let layers = target.layers.iter().filter_map(|&layer| Some((layer, target.group.yardsticks[layer]?)));
            let layers = layers.map(|(layer, yardstick)| {
                self.place(&target.group.name, layer, yardstick, states.matrix(texts, Site::Block(layer)))
            });
            Ok(GroupProjection { name: target.group.name.clone(), layers: layers.collect::<Result<_>>()? })
        });
        Ok(Projection { texts: texts.to_vec(), groups: groups.collect::<Result<_>>()? })
    }

    fn place(
        &self,
        group: &str,
        layer: usize,
        typical_distance: Yardstick,
        states: Mat<f64>,
    ) -> Result<LayerProjection> {
        let basis = self.0.matrix(&format!("{group}/{layer}/basis"))?.to_f64();
        let anchor = self.0.matrix(&format!("{group}/{layer}/anchor"))?.to_f64();
        let (coordinates, origin) = (&states * basis.transpose(), anchor.row(0) * basis.transpose());
        let points = states.row_iter().zip(coordinates.row_iter()).map(|(state, coordinates)| {
            let (inside, whole) =
                ((coordinates - &origin).squared_norm_l2(), (state - anchor.row(0)).squared_norm_l2());
            let moved = whole > 1e-10 * anchor.squared_norm_l2();
            Placement {
                coordinates: coordinates.iter().copied().collect(),
                distance: inside.sqrt(),
                invariant_share: ratio(inside, whole).filter(|_| moved),
            }
        });
        let chance_share = basis.nrows() as f64 / basis.ncols() as f64;
        Ok(LayerProjection {
            layer,
            typical_distance,
            chance_share,
            points: points.collect(),
            anchor: origin.iter().copied().collect(),
        })
    }
}
