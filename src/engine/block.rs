//! One decoder block: its weights on a device, and the steps before and after attention.

use candle_core::{D, Tensor};
use rayon::prelude::*;

use super::{
    Model,
    compute::{Linear, Norm},
    routing::Routing,
};
use crate::{
    checkpoint::{Affine, Role},
    domain::Result,
};

struct Mlp {
    /// The gate, if there is one, and then the up projection.
    input: Linear,
    gated: bool,
    output: Linear,
}

/// Modules of which a router picks a few for each token.
struct Experts<T> {
    router: Linear,
    each: Vec<T>,
    bias: Option<Tensor>,
}

enum Projections {
    /// Queries, keys and values in one product, and the output.
    Plain(Linear, Linear),
    /// Keys and values, and each expert's queries and output.
    Routed(Linear, Experts<(Linear, Linear)>),
}

pub(super) struct Block {
    attention_norm: Norm,
    projections: Projections,
    query_key_norms: Option<(Norm, Norm)>,
    attention_output_norm: Option<Norm>,
    mlp_norm: Norm,
    mlp: Option<Mlp>,
    shared_gate: Option<Linear>,
    experts: Option<Experts<Mlp>>,
    mlp_output_norm: Option<Norm>,
}

impl Block {
    pub fn load(model: &Model, layer: usize) -> Result<Self> {
        use Role::*;
        let (checkpoint, at) = (model.checkpoint(), Some(layer));
        let nth = |role, expert| checkpoint.expert(role, layer, expert);
        let joined = |roles: &[Role], expert| {
            model.linear(&roles.iter().filter_map(|role| nth(*role, expert)).collect::<Vec<_>>())
        };
        let pair = |first: &[Role], second, expert| {
            let (first, second) = rayon::join(|| joined(first, expert), || joined(&[second], expert));
            Ok((first?, second?))
        };
        let mlp = |[gate, up, down]: [Role; 3], expert| {
            pair(&[gate, up], down, expert).map(|(input, output)| Mlp {
                input,
                gated: nth(gate, expert).is_some(),
                output,
            })
        };
        let norm = |role| checkpoint.find(role, at).map(|_| model.norm(role, at)).transpose();
        let projections = || -> Result<_> {
            let Some(router) = nth(AttentionRouter, 0) else {
                return pair(&[Query, Key, Value], AttentionOutput, 0)
                    .map(|(qkv, output)| Projections::Plain(qkv, output));
            };
            let experts = Experts::load(model, router, nth(AttentionBias, 0), |expert| {
                pair(&[ExpertQuery], ExpertOutput, expert)
            })?;
            Ok(Projections::Routed(joined(&[Key, Value], 0)?, experts))
        };
        let (projections, dense) =
            rayon::join(projections, || nth(Up, 0).map(|_| mlp([Gate, Up, Down], 0)).transpose());
        let experts = nth(Router, 0).map(|router| {
            Experts::load(model, router, nth(MlpBias, 0), |expert| mlp([ExpertGate, ExpertUp, ExpertDown], expert))
        });
        Ok(Self {
            attention_norm: model.norm(AttentionNorm, at)?,
            projections: projections?,
            query_key_norms: norm(QueryNorm)?.zip(norm(KeyNorm)?),
            attention_output_norm: norm(AttentionOutputNorm)?,
            mlp_norm: model.norm(MlpNorm, at)?,
            mlp: dense?,
            shared_gate: nth(SharedGate, 0).map(|gate| model.linear(&[gate])).transpose()?,
            experts: experts.transpose()?,
            mlp_output_norm: norm(MlpOutputNorm)?,
        })
    }

    /// Each row's queries, keys and values.
    pub fn project(&self, model: &Model, residual: &Tensor) -> Result<Tensor> {
        let (compute, decoder, rows) = (&model.compute, &model.decoder, residual.dim(0)?);
        let input = compute.norm(residual, &self.attention_norm)?;
        let mut qkv = match &self.projections {
            Projections::Plain(qkv, _) => compute.linear(&input, qkv, None)?,
            Projections::Routed(keys_and_values, experts) => {
                let routing = Routing::choose(model, &input, &experts.router)?;
                let queries =
                    routing.run(&input, |expert, input| compute.linear(input, &experts.each[expert].0, None))?;
                // Each chosen expert has a query for every key head, and attention wants them by key head.
                let queries = queries.reshape((rows, (), decoder.key_heads, decoder.head_width))?.transpose(1, 2)?;
                Tensor::cat(&[queries.flatten_from(1)?, compute.linear(&input, keys_and_values, None)?], 1)?
            }
        };
        if let Some((query_norm, key_norm)) = &self.query_key_norms {
            let (queries, keys) = (decoder.heads * decoder.head_width, decoder.key_heads * decoder.head_width);
            let part = |first, width| qkv.narrow(1, first, width)?.contiguous();
            // A norm takes as many coordinates at a time as it has gains: one head, or all.
            let normed = |part: Tensor, norm: &Norm| -> Result<Tensor> {
                Ok(compute.norm(&part.reshape(((), norm.gain.dim(0)?))?, norm)?.reshape((rows, ()))?)
            };
            let parts = [
                normed(part(0, queries)?, query_norm)?,
                normed(part(queries, keys)?, key_norm)?,
                part(queries + keys, keys)?,
            ];
            qkv = Tensor::cat(&parts, 1)?;
        }
        Ok(decoder.clip.map_or(Ok(qkv.clone()), |clip| qkv.clamp(-clip, clip))?.contiguous()?)
    }

    /// The residual stream after the block, from that before it and what attention gave.
    pub fn finish(&self, model: &Model, before: &Tensor, attended: &Tensor) -> Result<Tensor> {
        let compute = &model.compute;
        // A product adds itself to the stream, unless a norm must see it first.
        let add = |stream: &Tensor, norm: &Option<Norm>, branch: &dyn Fn(Option<&Tensor>) -> Result<Tensor>| match norm
        {
            Some(norm) => Ok((stream + compute.norm(&branch(None)?, norm)?)?),
            None => branch(Some(stream)),
        };
        let middle =
            add(before, &self.attention_output_norm, &|onto| self.attention_output(model, before, attended, onto))?;
        let input = compute.norm(if model.decoder.parallel { before } else { &middle }, &self.mlp_norm)?;
        add(&middle, &self.mlp_output_norm, &|onto| self.mlp_output(model, &input, onto))
    }

    fn attention_output(
        &self,
        model: &Model,
        before: &Tensor,
        attended: &Tensor,
        onto: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (compute, decoder) = (&model.compute, &model.decoder);
        let experts = match &self.projections {
            Projections::Plain(_, output) => return compute.linear(attended, output, onto),
            Projections::Routed(_, experts) => experts,
        };
        let routing = Routing::choose(model, &compute.norm(before, &self.attention_norm)?, &experts.router)?;
        let by_expert =
            attended.reshape((attended.dim(0)?, decoder.key_heads, (), decoder.head_width))?.transpose(1, 2)?;
        let by_expert = by_expert.reshape(((), decoder.key_heads * decoder.head_width))?;
        let outputs = routing.run(&by_expert, |expert, input| compute.linear(input, &experts.each[expert].1, None))?;
        experts.total(&routing, &outputs, onto)
    }

    fn mlp_output(&self, model: &Model, input: &Tensor, onto: Option<&Tensor>) -> Result<Tensor> {
        let routed = self.experts.as_ref().map(|experts| {
            let routing = Routing::choose(model, input, &experts.router)?;
            experts.total(
                &routing,
                &routing.run(input, |expert, input| experts.each[expert].run(model, input, None))?,
                onto,
            )
        });
        let routed = routed.transpose()?;
        match (&self.mlp, &self.shared_gate, routed) {
            (Some(mlp), Some(gate), Some(routed)) => {
                let share = candle_nn::ops::sigmoid(&model.compute.linear(input, gate, None)?)?;
                Ok((routed + mlp.run(model, input, None)?.broadcast_mul(&share)?)?)
            }
            (Some(mlp), _, routed) => mlp.run(model, input, routed.as_ref().or(onto)),
            (None, _, routed) => routed.ok_or_else(|| crate::domain::Error::internal("a block has no MLP")),
        }
    }
}

impl Mlp {
    fn run(&self, model: &Model, input: &Tensor, onto: Option<&Tensor>) -> Result<Tensor> {
        let compute = &model.compute;
        let active = compute.expand(input, &self.input, model.decoder.activation, self.gated)?;
        compute.linear(&active, &self.output, onto)
    }
}

impl<T: Send> Experts<T> {
    fn load(
        model: &Model,
        router: &Affine,
        bias: Option<&Affine>,
        each: impl Fn(usize) -> Result<T> + Send + Sync,
    ) -> Result<Self> {
        Ok(Self {
            router: model.linear(&[router])?,
            each: (0..router.weight.rows()).into_par_iter().map(each).collect::<Result<_>>()?,
            bias: bias.map(|bias| model.vector(bias.weight.vector()?)).transpose()?,
        })
    }

    /// Each token's experts' outputs, weighted and added `onto` its row.
    fn total(&self, routing: &Routing, outputs: &Tensor, onto: Option<&Tensor>) -> Result<Tensor> {
        let outputs = outputs.reshape((routing.weights.dim(0)?, (), outputs.dim(D::Minus1)?))?;
        let total = routing.weights.unsqueeze(1)?.matmul(&outputs)?.squeeze(1)?;
        Ok([self.bias.as_ref(), onto].into_iter().flatten().try_fold(total, |total, more| total.broadcast_add(more))?)
    }
}
