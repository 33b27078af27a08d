#include "placement/cost/rank_share.h"

#include <algorithm>

namespace spillway {

void share_disk(Machine& machine, int ranks) {
  if (machine.disk_bytes != INT64_MAX) machine.disk_bytes /= ranks;
  machine.rates.disk.read_bytes /= ranks;
  machine.rates.disk.write_bytes /= ranks;
}

Machine rank_share(Machine whole, int ranks) {
  if (ranks == 1) return whole;
  Rates& rates = whole.rates;
  // The most that the host's memory was seen to move. Ranks keep in step, so they all want it at once.
  const double bandwidth =
      std::max({rates.host_update_bytes, rates.upload_bytes, rates.download_bytes, 2 * rates.duplex_bytes,
                rates.contended_update_bytes + 2 * rates.contended_duplex_bytes}) /
      ranks;
  for (const auto rate : {&Rates::host_update_bytes, &Rates::host_coded_elements, &Rates::contended_update_bytes}) {
    rates.*rate /= ranks;
  }
  rates.upload_bytes = std::min(rates.upload_bytes, bandwidth);
  rates.download_bytes = std::min(rates.download_bytes, bandwidth);
  rates.duplex_bytes = std::min(rates.duplex_bytes, bandwidth / 2);
  rates.contended_duplex_bytes = std::min(rates.contended_duplex_bytes, (bandwidth - rates.contended_update_bytes) / 2);
  whole.host_bytes /= ranks;
  share_disk(whole, ranks);
  if (whole.has_one_memory()) whole.device_bytes /= ranks;
  if (whole.has_gpu) return whole;

  for (const auto rate :
       {&Rates::product_flops, &Rates::fp32_product_flops, &Rates::attention_flops, &Rates::device_bytes}) {
    rates.*rate /= ranks;
  }
  return whole;
}

}  // namespace spillway
