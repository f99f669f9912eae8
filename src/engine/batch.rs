//! Sequences packed as a tree, so that a shared prefix is computed once.

use std::collections::HashMap;

/// A token's row in a pass.
pub type RowId = usize;

/// The sequences of a batch: the index of each, and the row of each of its tokens.
pub type Members = Vec<(usize, Vec<RowId>)>;

/// Which row comes before each row in its sequence.
#[derive(Clone, Default)]
pub(super) struct Ancestry {
    parents: Vec<Option<RowId>>,
    pub positions: Vec<u32>,
}

impl Ancestry {
    pub fn len(&self) -> usize {
        self.parents.len()
    }

    pub fn parent(&self, row: RowId) -> Option<RowId> {
        self.parents[row]
    }

    pub fn push(&mut self, parent: Option<RowId>) -> RowId {
        self.positions.push(parent.map_or(0, |parent| self.positions[parent] + 1));
        self.parents.push(parent);
        self.len() - 1
    }

    /// The rows that `row` attends to, from itself back to the first.
    pub fn lineage(&self, row: RowId) -> impl Iterator<Item = RowId> {
        std::iter::successors(Some(row), |&row| self.parents[row])
    }
}

#[derive(Default)]
pub struct Batch {
    pub(super) tokens: Vec<u32>,
    pub(super) ancestry: Ancestry,
    children: HashMap<(Option<RowId>, u32), RowId>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// Adds a sequence, and gives the row of each of its tokens.
    pub fn add(&mut self, sequence: &[u32]) -> Vec<RowId> {
        let mut parent = None;
        let place = |&token: &u32| {
            let row = *self.children.entry((parent, token)).or_insert_with(|| {
                self.tokens.push(token);
                self.ancestry.push(parent)
            });
            parent = Some(row);
            row
        };
        sequence.iter().map(place).collect()
    }

    /// Cuts sequences into batches of about `limit` rows, keeping shared prefixes together.
    pub fn cut(sequences: &[impl AsRef<[u32]>], limit: usize) -> Vec<(Self, Members)> {
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| sequences[index].as_ref());
        let mut batches: Vec<(Self, Members)> = Vec::new();
        for index in order {
            if batches.last().is_none_or(|(batch, _)| batch.rows() >= limit) {
                batches.push(Default::default());
            }
            if let Some((batch, members)) = batches.last_mut() {
                members.push((index, batch.add(sequences[index].as_ref())));
            }
        }
        batches
    }
}

/// Cuts items into runs whose sizes add up to at most `limit`, or that hold a single item.
pub fn runs_within<T>(mut items: &[T], size: impl Fn(&T) -> usize, limit: usize) -> Vec<&[T]> {
    let mut runs = Vec::new();
    while !items.is_empty() {
        let mut total = 0;
        let fitting = items.iter().take_while(|item| {
            total += size(item);
            total <= limit
        });
        let (run, rest) = items.split_at(fitting.count().max(1));
        runs.push(run);
        items = rest;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_prefix_takes_its_rows_once() {
        let mut batch = Batch::default();
        assert_eq!(batch.add(&[5, 6, 7]), [0, 1, 2]);
        assert_eq!(batch.add(&[5, 6, 8, 7]), [0, 1, 3, 4]);
        assert_eq!(batch.add(&[6]), [5]);
        assert_eq!(batch.ancestry.positions, [0, 1, 2, 2, 3, 0]);
        assert_eq!(batch.ancestry.lineage(4).collect::<Vec<_>>(), [4, 3, 1, 0]);
    }
}
