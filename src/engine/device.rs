//! Finds the devices that the `device` setting names, and asks them about their memory.

use candle_core::{DType, Device, Tensor};
use itertools::Itertools;

use super::Compute;
use crate::domain::{Code, Result};

fn cuda(index: usize) -> candle_core::Result<Compute> {
    // By default candle gives each thread a stream of its own, and a job's threads share their tensors.
    let device = Device::new_cuda_with_stream(index)?;
    // An older card opens, but lacks these kernels.
    let ones = Tensor::ones((8, 8), DType::F32, &device)?.to_dtype(DType::BF16)?;
    ones.matmul(&ones)?.to_dtype(DType::F32)?.to_vec2::<f32>()?;
    Ok(Compute::gpu(device))
}

fn gpus() -> usize {
    #[cfg(feature = "cuda")]
    return candle_core::cuda::cudarc::driver::CudaContext::device_count().unwrap_or(0) as usize;
    #[cfg(not(feature = "cuda"))]
    0
}

impl Compute {
    /// One for each device. `auto` is every GPU that works, or else the CPU.
    pub fn open(setting: &str) -> Result<Vec<Self>> {
        if setting == "auto" {
            let usable =
                |index| cuda(index).inspect_err(|error| tracing::error!(%error, "cuda:{index} cannot be used")).ok();
            let all: Vec<_> = (0..gpus()).filter_map(usable).collect();
            return Ok(if all.is_empty() { vec![Self::cpu()] } else { all });
        }
        let open = |name: &str| match (name, name.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::cpu()),
            ("rehearsal", _) => Ok(Self::gpu(Device::Cpu)),
            (_, Some(Ok(index))) => cuda(index).map_err(|error| {
                let remedy = if cfg!(feature = "cuda") { "check the driver" } else { "build with `--features cuda`" };
                Code::DeviceUnavailable
                    .because(format!("{name} cannot be used ({error}); {remedy}, or pass --device cpu"))
            }),
            _ => Err(Code::InvalidSettings
                .because(format!("the device {name:?} is not one of auto, cpu, cuda:N or rehearsal"))),
        };
        setting.split(',').map(str::trim).unique().map(open).collect()
    }

    /// A GPU's free and total bytes.
    pub fn memory(&self) -> Option<(u64, u64)> {
        match &self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                device.cuda_stream().context().mem_get_info().ok().map(|(free, total)| (free as u64, total as u64))
            }
            _ => None,
        }
    }

    /// Waits for the work under way, after which what was dropped is really free. It fails for good
    /// once a fault has spoilt the GPU's context.
    pub fn settle(&self) -> Result<()> {
        Ok(self.device.synchronize()?)
    }
}
