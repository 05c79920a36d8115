//! Puts one question about each of some objects to the admin API.

use anyhow::Result;
use shoal_proto::v1::Key;
use tonic::{Response, Status};

use super::CommonArgs;
use super::connect::{AdminSession, Clients};
use super::object::{ObjectArgs, PerObject};

pub struct ObjectSession<'a> {
    admin: AdminSession<'a>,
    pub keys: PerObject<Key>,
}

impl<'a> ObjectSession<'a> {
    pub(super) async fn start(objects: &ObjectArgs, common: &'a CommonArgs) -> Result<Self> {
        let cluster = common.open().await?;
        let keys = objects.keys(&cluster.client).await?;
        Ok(Self { admin: AdminSession::start(common, &cluster).await?, keys })
    }

    pub async fn ask<T>(
        &mut self,
        call: impl AsyncFn(&mut Clients, Option<Key>) -> Result<Response<T>, Status>,
    ) -> Result<PerObject<T>> {
        let mut responses = Vec::new();
        for key in &self.keys.items {
            responses.push(self.admin.call(async |clients| call(clients, Some(key.clone())).await).await?);
        }
        Ok(self.keys.answered_by(responses))
    }
}
