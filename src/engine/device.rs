//! Finds the devices that the `device` setting names, and asks them about their memory.

use candle_core::Device;

use super::Compute;
use crate::domain::{Code, Result};

/// By default candle gives each thread a stream of its own, and a job's threads share their tensors.
fn cuda(index: usize) -> candle_core::Result<Compute> {
    Device::new_cuda_with_stream(index).map(Compute::gpu)
}

impl Compute {
    /// One for each device. `auto` is every GPU, or else the CPU.
    pub fn open(setting: &str) -> Result<Vec<Self>> {
        if setting == "auto" {
            let all: Vec<_> = (0..).map_while(|index| cuda(index).ok()).collect();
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
        itertools::Itertools::unique(setting.split(',').map(str::trim)).map(open).collect()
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
