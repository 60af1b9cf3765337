use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use burn_moe::remote;
use clap::Args;

use crate::options::ModelOptions;

#[derive(Args)]
pub struct Worker {
    /// The address to listen on. Any but loopback needs BURN_MOE_WORKER_KEY
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// The port; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 7070)]
    port: u16,
    #[command(flatten)]
    model: ModelOptions,
}

impl Worker {
    pub fn run(self) -> Result<()> {
        let (path, options) = self.model.prepare()?;
        let worker = remote::Worker::bind(path, &options, (self.host, self.port).into())?;
        eprintln!("listening on {}", worker.address());
        Ok(worker.serve()?)
    }
}
