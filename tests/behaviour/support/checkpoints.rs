//! Random Llama checkpoints, and the disguises that can be put on them.

use std::{collections::BTreeMap, path::Path};

use faer::Mat;
use forebear::analysis::algebra::{gaussian, generator, orthonormal};
use rand::seq::SliceRandom;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;

const WIDTH: usize = 32;
pub const NEURONS: usize = 128;

/// Rows of the embedding: more than the fixtures' tokenizer has ids.
const VOCABULARY: usize = 1600;

const ATTENTION_READERS: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];

pub type Layer = BTreeMap<&'static str, Mat<f64>>;

#[derive(Clone)]
pub struct Llama {
    pub embedding: Mat<f64>,
    /// Tied to the embedding if there is none.
    pub head: Option<Mat<f64>>,
    pub layers: Vec<Layer>,
}

fn random(rows: usize, columns: usize, seed: u64, name: &str) -> Mat<f64> {
    gaussian(rows, columns, &mut generator(seed, name)) * faer::Scale(0.2)
}

fn gain(seed: u64, name: &str) -> Mat<f64> {
    random(WIDTH, 1, seed, name) + Mat::<f64>::ones(WIDTH, 1)
}

impl Llama {
    pub fn new(seed: u64) -> Self {
        Self::sized(seed, 4, NEURONS)
    }

    pub fn sized(seed: u64, layers: usize, neurons: usize) -> Self {
        let layer = |index: usize| {
            let attention = ATTENTION_READERS.into_iter().chain(["self_attn.o_proj"]).map(|name| (name, WIDTH, WIDTH));
            let mlp =
                [("mlp.gate_proj", neurons, WIDTH), ("mlp.up_proj", neurons, WIDTH), ("mlp.down_proj", WIDTH, neurons)];
            let matrices = attention
                .chain(mlp)
                .map(|(name, rows, columns)| (name, random(rows, columns, seed, &format!("{index} {name}"))));
            let gains = ["input_layernorm", "post_attention_layernorm"]
                .map(|name| (name, gain(seed, &format!("{index} {name}"))));
            matrices.chain(gains).collect()
        };
        Self {
            embedding: random(VOCABULARY, WIDTH, seed, "embedding"),
            head: None,
            layers: (0..layers).map(layer).collect(),
        }
    }

    /// Adds noise of `ratio` times the weights' spread to the blocks.
    pub fn noisy(self, ratio: f64) -> Self {
        self.changed(999, ratio, |_| true)
    }

    /// The same for the weights whose names `chosen` accepts.
    pub fn changed(mut self, seed: u64, ratio: f64, chosen: fn(&str) -> bool) -> Self {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            for (name, matrix) in layer.iter_mut().filter(|(name, _)| chosen(name)) {
                *matrix +=
                    random(matrix.nrows(), matrix.ncols(), seed, &format!("noise {index} {name}")) * faer::Scale(ratio);
            }
        }
        self
    }

    /// Rounds the blocks' matrices to multiples of `step`.
    pub fn rounded(mut self, step: f64) -> Self {
        for matrix in self.layers.iter_mut().flat_map(Layer::values_mut).filter(|matrix| matrix.ncols() > 1) {
            *matrix = Mat::from_fn(matrix.nrows(), matrix.ncols(), |i, j| (matrix[(i, j)] / step).round() * step);
        }
        self
    }

    /// Gives `other` this share of every weight.
    pub fn merged(mut self, other: &Self, share: f64) -> Self {
        let blocks =
            self.layers.iter_mut().flat_map(Layer::values_mut).zip(other.layers.iter().flat_map(Layer::values));
        for (ours, theirs) in blocks.chain([(&mut self.embedding, &other.embedding)]) {
            *ours = &*ours * faer::Scale(1.0 - share) + theirs * faer::Scale(share);
        }
        self
    }

    /// Makes each neuron several, whose outputs are mostly noise that adds up to nothing.
    pub fn split(self, pieces: usize) -> Self {
        let count = self.layers[0]["mlp.up_proj"].nrows();
        let mut split = self.with_neurons(&(0..count * pieces).map(|piece| (piece % count, 1.0)).collect::<Vec<_>>());
        for (index, layer) in split.layers.iter_mut().enumerate() {
            let (noise, down) = (random(WIDTH, count * pieces, 996, &index.to_string()), &layer["mlp.down_proj"]);
            let masked =
                |i, j| down[(i, j)] / pieces as f64 + noise[(i, j)] - noise[(i, (j + count) % (count * pieces))];
            layer.insert("mlp.down_proj", Mat::from_fn(WIDTH, count * pieces, masked));
        }
        split
    }

    /// Deals each layer's neurons out over several layers, among neurons of a stranger.
    pub fn scattered(self, parts: usize) -> Self {
        let mut host = Self::sized(995, self.layers.len() * parts, self.layers[0]["mlp.up_proj"].nrows());
        for (index, layer) in host.layers.iter_mut().enumerate() {
            let own = &self.layers[index / parts];
            layer.insert("post_attention_layernorm", own["post_attention_layernorm"].clone());
            for neuron in (index % parts..own["mlp.up_proj"].nrows()).step_by(parts) {
                layer.get_mut("mlp.gate_proj").unwrap().row_mut(neuron).copy_from(own["mlp.gate_proj"].row(neuron));
                layer.get_mut("mlp.down_proj").unwrap().col_mut(neuron).copy_from(own["mlp.down_proj"].col(neuron));
            }
        }
        Self { layers: host.layers, ..self }
    }

    pub fn with_layers(self, order: &[usize]) -> Self {
        Self { layers: order.iter().map(|&index| self.layers[index].clone()).collect(), ..self }
    }

    /// Rebuilds each MLP from these of its neurons, each with its output scaled.
    pub fn with_neurons(mut self, chosen: &[(usize, f64)]) -> Self {
        for layer in &mut self.layers {
            let (gate, up, down) = (&layer["mlp.gate_proj"], &layer["mlp.up_proj"], &layer["mlp.down_proj"]);
            let gate = Mat::from_fn(chosen.len(), WIDTH, |i, j| gate[(chosen[i].0, j)]);
            let up = Mat::from_fn(chosen.len(), WIDTH, |i, j| {
                if chosen[i].1 == 0.0 { 0.0 } else { up[(chosen[i].0, j)] / chosen[i].1 }
            });
            let down = Mat::from_fn(WIDTH, chosen.len(), |i, j| down[(i, chosen[j].0)] * chosen[j].1);
            layer.extend([("mlp.gate_proj", gate), ("mlp.up_proj", up), ("mlp.down_proj", down)]);
        }
        self
    }

    /// Rotates the residual stream, folds the gains away, and shuffles and rescales the neurons.
    pub fn laundered(mut self) -> Self {
        let rotation = orthonormal(random(WIDTH, WIDTH, 998, "rotation").as_ref());
        self.embedding = &self.embedding * &rotation;
        self.head = self.head.map(|head| head * &rotation);
        for layer in &mut self.layers {
            for (norm, readers) in [
                ("input_layernorm", &ATTENTION_READERS[..]),
                ("post_attention_layernorm", &["mlp.gate_proj", "mlp.up_proj"]),
            ] {
                let gain = layer.insert(norm, Mat::ones(WIDTH, 1)).unwrap();
                for reader in readers {
                    layer.insert(reader, &layer[reader] * gain.col(0).as_diagonal() * &rotation);
                }
            }
            for writer in ["self_attn.o_proj", "mlp.down_proj"] {
                layer.insert(writer, rotation.transpose() * &layer[writer]);
            }
        }
        let mut order: Vec<_> =
            (0..self.layers[0]["mlp.up_proj"].nrows()).zip([-3.0, 0.25, 1e-24, 1e24].into_iter().cycle()).collect();
        order.shuffle(&mut generator(997, "order"));
        self.with_neurons(&order)
    }

    /// Sets every weight of some neurons, in every layer.
    pub fn with_constant_neurons(mut self, neurons: std::ops::Range<usize>, value: f64) -> Self {
        for layer in &mut self.layers {
            layer.get_mut("mlp.gate_proj").unwrap().subrows_mut(neurons.start, neurons.len()).fill(value);
            layer.get_mut("mlp.down_proj").unwrap().subcols_mut(neurons.start, neurons.len()).fill(value);
        }
        self
    }

    pub fn with_zero_block(mut self, layer: usize) -> Self {
        self.layers[layer].values_mut().for_each(|matrix| matrix.as_mut().fill(0.0));
        self
    }

    pub fn write(&self, folder: &Path) {
        self.write_shards(folder, 1);
    }

    pub fn write_shards(&self, folder: &Path, shards: usize) {
        std::fs::create_dir_all(folder).unwrap();
        let config = json!({
            "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": self.layers[0]["mlp.up_proj"].nrows(),
            "num_hidden_layers": self.layers.len(), "num_attention_heads": 4, "tie_word_embeddings": true, "bos_token_id": 1,
        });
        std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
        std::fs::copy(super::fixture("llama/tokenizer.json"), folder.join("tokenizer.json")).unwrap();

        let ones = Mat::ones(WIDTH, 1);
        let blocks = self.layers.iter().enumerate().flat_map(|(index, layer)| {
            layer.iter().map(move |(name, matrix)| (format!("layers.{index}.{name}"), matrix))
        });
        let tensors = blocks
            .chain([("embed_tokens".into(), &self.embedding), ("norm".into(), &ones)])
            .chain(self.head.iter().map(|head| ("lm_head".into(), head)))
            .map(|(name, matrix)| {
                let bytes: Vec<u8> =
                    matrix.row_iter().flat_map(|row| row.iter().flat_map(|&x| (x as f32).to_le_bytes())).collect();
                let shape =
                    if matrix.ncols() == 1 { vec![matrix.nrows()] } else { vec![matrix.nrows(), matrix.ncols()] };
                (format!("model.{name}.weight"), shape, bytes)
            });
        let (tensors, mut index): (Vec<_>, _) = (tensors.collect(), BTreeMap::new());
        for shard in 0..shards {
            let file = if shards == 1 {
                "model.safetensors".into()
            } else {
                format!("model-{:05}-of-{shards:05}.safetensors", shard + 1)
            };
            let own = tensors.iter().skip(shard).step_by(shards);
            index.extend(own.clone().map(|(name, ..)| (name, file.clone())));
            let views =
                own.map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
            std::fs::write(folder.join(file), safetensors::serialize(views, None).unwrap()).unwrap();
        }
        if shards > 1 {
            std::fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": index}).to_string())
                .unwrap();
        }
    }
}
