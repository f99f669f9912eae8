//! A sweep's cells averaged the ways that the paper's tables and curves are.

use std::hash::Hash;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Component, Donor,
    sweep::{Cell, SweptGroup},
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SweepSummary)]
pub struct Summary {
    /// Over all groups, each at the swept layers of its zone: the paper's Tables 4 and 6.
    pub zone: Vec<Average>,
    /// The same for each group: Tables 7 and 8 are the rows with the donor `between`.
    pub by_group: Vec<Average>,
    /// Each layer over all groups.
    pub by_layer: Vec<Average>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Average {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<usize>,
    pub component: Component,
    pub donor: Donor,
    pub k: usize,
    pub alpha: f64,
    pub kl: f64,
    pub mse: f64,
    /// How many cells were averaged.
    pub cells: usize,
}

impl Summary {
    pub fn of(cells: &[Cell], groups: &[SweptGroup]) -> Self {
        let in_zone =
            |cell: &&Cell| groups.iter().any(|group| group.name == cell.group && group.zone.contains(&cell.layer));
        Self {
            zone: average(cells.iter().filter(in_zone), |_| (None, None)),
            by_group: average(cells.iter().filter(in_zone), |cell| (Some(&cell.group), None)),
            by_layer: average(cells.iter(), |cell| (None, Some(cell.layer))),
        }
    }
}

/// Groups items by a key, in the order in which the keys first appear.
fn in_order<T, K: Hash + Eq + Clone>(items: impl Iterator<Item = T> + Clone, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut members = items.clone().into_group_map_by(&key);
    items.filter_map(|item| members.remove(&key(&item))).collect()
}

fn average<'a>(
    cells: impl Iterator<Item = &'a Cell> + Clone,
    keep: impl Fn(&'a Cell) -> (Option<&'a String>, Option<usize>),
) -> Vec<Average> {
    let alike = in_order(cells, |cell| (keep(cell), cell.component, cell.donor, cell.k, cell.alpha.to_bits()));
    let average = |cells: Vec<&'a Cell>| {
        let (Cell { component, donor, k, alpha, .. }, (group, layer)) = (cells[0].clone(), keep(cells[0]));
        let mean = |of: fn(&Cell) -> f64| cells.iter().map(|cell| of(cell)).sum::<f64>() / cells.len() as f64;
        let (kl, mse) = (mean(|cell| cell.effect.kl), mean(|cell| cell.effect.mse));
        Average { group: group.cloned(), layer, component, donor, k, alpha, kl, mse, cells: cells.len() }
    };
    alike.into_iter().map(average).collect()
}
