//! Sends each token to the experts that its router scores highest.

use candle_core::Tensor;
use itertools::Itertools;

use super::{Model, compute::Linear};
use crate::domain::Result;

/// A token has one slot for each of its experts.
pub(super) struct Routing {
    /// For each expert, the slots that it fills.
    slots: Vec<Vec<u32>>,
    /// A row a token and a column a slot.
    pub weights: Tensor,
}

impl Routing {
    pub fn choose(model: &Model, input: &Tensor, router: &Linear) -> Result<Self> {
        let (chosen, renormalise) = (model.decoder.experts_a_token, model.decoder.renormalise);
        let shares: Vec<Vec<f32>> =
            candle_nn::ops::softmax_last_dim(&model.compute.linear(input, router, None)?)?.to_vec2()?;
        let (mut slots, mut weights) = (vec![Vec::new(); router.weight.dim(0)?], Vec::new());
        for shares in &shares {
            let best = (0..shares.len())
                .k_smallest_by(chosen, |&a, &b| shares[b].total_cmp(&shares[a]).then(a.cmp(&b)))
                .collect_vec();
            let total: f32 = if renormalise { best.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
            for expert in best {
                slots[expert].push(weights.len() as u32);
                weights.push(shares[expert] / total);
            }
        }
        Ok(Self { slots, weights: Tensor::from_vec(weights, (shares.len(), chosen), input.device())? })
    }

    /// A row a slot: what its expert makes of its row of `input`, which has a row a token or a row a slot.
    pub fn run(&self, input: &Tensor, expert: impl Fn(usize, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let (input, count, device) = (input.contiguous()?, self.weights.elem_count(), input.device());
        let slots_a_row = (count / input.dim(0)?) as u32;
        let busy = self.slots.iter().enumerate().filter(|(_, slots)| !slots.is_empty());
        let outputs = busy.map(|(index, slots)| {
            expert(
                index,
                &input.index_select(&Tensor::from_iter(slots.iter().map(|slot| slot / slots_a_row), device)?, 0)?,
            )
        });
        let by_expert = Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)?;
        let mut places = vec![0u32; count];
        self.slots.iter().flatten().zip(0..).for_each(|(&slot, place)| places[slot as usize] = place);
        Ok(by_expert.index_select(&Tensor::new(places, device)?, 0)?)
    }
}
