//! Claims and volumes.

use ullage_model::{Claim, ClaimRequest, Mount, Volume, VolumeShape};
use ullage_proto::cache as pb;

use super::{Malformed, Wire, or_default, wire};

wire! { Claim => pb::Claim, convert { nodes, wanted } copy { is_exclusive as exclusive } always { mount } }
wire! { Mount => pb::Mount, convert { claim, driver, handle, chosen } copy {} always {} }
wire! { Volume => pb::Volume, convert { labels, nodes } copy {} always { shape } }
wire! {
    VolumeShape => pb::VolumeShape,
    convert { class as storage_class, attributes_class, modes }
    copy { bytes as bytes, is_block as block }
    always {}
}

impl Wire for ClaimRequest {
    type Message = pb::Wanted;

    fn to_wire(&self) -> pb::Wanted {
        pb::Wanted {
            shape: Some(self.shape.to_wire()),
            selector: Some(self.selector.to_wire()),
            provisionable: self.provision_on.is_some(),
            provision_on: self.provision_on.to_wire().unwrap_or_default(),
        }
    }

    fn from_wire(request: pb::Wanted) -> Result<Self, Malformed> {
        Ok(Self {
            shape: or_default(request.shape)?,
            selector: or_default(request.selector)?,
            provision_on: Wire::from_wire(request.provisionable.then_some(request.provision_on))?,
        })
    }
}
