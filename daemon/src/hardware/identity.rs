//! A NIC's make and firmware, for comparing hosts and for a trial's report.

use rocecc_client::status::Nic;
use rocecc_client::verbs::Port;

use super::devices::read;

pub fn identify(port: &Port) -> Nic {
    let Some(device) = port.path.ancestors().nth(2) else { return Nic::default() };
    let text = |name| read(&device.join(name)).filter(|text| !text.is_empty());
    let driver = std::fs::read_link(device.join("device/driver")).ok();
    let driver = driver.and_then(|link| Some(link.file_name()?.to_str()?.to_owned()));
    let pci_ids = || Some(format!("{}:{}", text("device/vendor")?, text("device/device")?));
    Nic {
        driver: driver.or_else(|| port.is_soft_roce().then(|| "rdma_rxe".into())),
        model: text("hca_type").or_else(pci_ids),
        firmware_version: text("fw_ver"),
    }
}
