// What Rust cannot call in DPDK: its inline functions, and those that take its large structures. `ffi.rs` declares these.
#define _GNU_SOURCE
#define ALLOW_EXPERIMENTAL_API
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>

#include <rte_alarm.h>
#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_mbuf.h>
#include <rte_tcp.h>
#include <rte_udp.h>

#include "memif.h"

#define LIES_AT(field, offset) _Static_assert(offsetof(struct rte_mbuf, field) == offset, "`Mbuf` in ffi.rs must match")
LIES_AT(buf_addr, 0);
LIES_AT(data_off, 16);
LIES_AT(nb_segs, 20);
LIES_AT(pkt_len, 36);
LIES_AT(data_len, 40);

#define RECEIVE_RING 2048
#define SEND_RING 512
// `MADV_COLLAPSE`, which not every C library names.
#define COLLAPSE 25
#define FINISHES (RTE_ETH_TX_OFFLOAD_TCP_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM)

struct cw_device {
    uint16_t port, queues;
    uint8_t mac[RTE_ETHER_ADDR_LEN];
    bool finishes_checksums;
};

// The first error that DPDK has logged since the last was taken. It says more than an error number does.
static char complaint[200];
static pthread_mutex_t complaint_lock = PTHREAD_MUTEX_INITIALIZER;

static ssize_t keep_complaint(void *cookie, const char *text, size_t length)
{
    pthread_mutex_lock(&complaint_lock);
    if (!complaint[0])
        snprintf(complaint, sizeof complaint, "%.*s", (int)length, text);
    pthread_mutex_unlock(&complaint_lock);
    return length;
}

size_t cw_take_complaint(char *to, size_t room)
{
    pthread_mutex_lock(&complaint_lock);
    size_t length = strnlen(complaint, room);
    memcpy(to, complaint, length);
    complaint[0] = 0;
    pthread_mutex_unlock(&complaint_lock);
    return length;
}

int cw_start(int count, char **arguments, void (*await)(void))
{
    await_workers = await;
    rte_openlog_stream(fopencookie(NULL, "w", (cookie_io_functions_t){.write = keep_complaint}));
    return rte_eal_init(count, arguments) < 0 ? -rte_errno : 0;
}

// Gives the calling thread a cache in each pool.
void cw_enter(void)
{
    if (rte_lcore_id() == LCORE_ID_ANY)
        rte_thread_register();
}

// These two are for drivers, whose header is not installed.
struct rte_eth_dev *rte_eth_dev_allocated(const char *name);
int rte_eth_dev_release_port(struct rte_eth_dev *device);

int cw_probe(const char *name, const char *arguments, struct cw_device *device)
{
    is_probing_memif = strstr(name, "net_memif") == name;
    int error = rte_dev_probe(arguments);
    // A server that cannot listen leaves its port behind, and so could never be tried again.
    if (error && error != -EEXIST && is_probing_memif && rte_eth_dev_allocated(name))
        rte_eth_dev_release_port(rte_eth_dev_allocated(name));
    is_probing_memif = false;
    if (error)
        return error;
    // Not every driver names a port after its device.
    struct rte_eth_dev_info info;
    RTE_ETH_FOREACH_DEV(device->port)
        if (!rte_eth_dev_info_get(device->port, &info) && !strcmp(rte_dev_name(info.device), name))
            return 0;
    return -ENODEV;
}

// Has the kernel move a part of a pool to huge pages. It can do that only for whole ones.
static void collapse(struct rte_mempool *pool, void *unused, struct rte_mempool_memhdr *part, unsigned number)
{
    void *start = RTE_PTR_ALIGN_FLOOR(part->addr, RTE_PGSIZE_2M);
    madvise(start, RTE_ALIGN_CEIL(RTE_PTR_DIFF(part->addr, start) + part->len, RTE_PGSIZE_2M), COLLAPSE);
}

static struct rte_mempool *make_pool(const char *name, uint32_t count, uint16_t room, int node)
{
    struct rte_pktmbuf_pool_private layout = {.mbuf_data_room_size = RTE_PKTMBUF_HEADROOM + room};
    // With no huge pages there is no DMA. DPDK would still give each buffer a page, and so all the same few cache sets.
    unsigned flags = rte_eal_has_hugepages() ? 0 : RTE_MEMPOOL_F_NO_IOVA_CONTIG;
    struct rte_mempool *pool =
        rte_mempool_create(name, count, sizeof(struct rte_mbuf) + layout.mbuf_data_room_size, RTE_MEMPOOL_CACHE_MAX_SIZE,
                           sizeof layout, rte_pktmbuf_pool_init, &layout, rte_pktmbuf_init, NULL, node, flags);
    if (pool && flags)
        rte_mempool_mem_iter(pool, collapse, NULL);
    return pool;
}

// A pool is never freed, since other devices may still be sending its buffers. The interface's next device finds it again.
int cw_pool(const char *name, uint16_t port, uint32_t count, uint16_t room, struct rte_mempool **pool)
{
    *pool = rte_mempool_lookup(name) ?: make_pool(name, count, room, rte_eth_dev_socket_id(port));
    *pool = *pool ?: make_pool(name, count, room, SOCKET_ID_ANY);
    return *pool ? 0 : -rte_errno;
}

static bool is_memif(const struct rte_eth_dev_info *info)
{
    return info->driver_name && !strcmp(info->driver_name, "net_memif");
}

// When its physical function is reset, a virtual one stays dead until it is opened anew.
static atomic_bool needs_reopening[RTE_MAX_ETHPORTS];

static int note_reset(uint16_t port, enum rte_eth_event_type event, void *argument, void *details)
{
    needs_reopening[port] = true;
    return 0;
}

bool cw_needs_reopening(uint16_t port)
{
    return needs_reopening[port];
}

// Lowers `device->queues` to what the device has.
int cw_configure(struct cw_device *device, uint16_t mtu, struct rte_mempool *pool)
{
    uint16_t port = device->port, receive_ring = RECEIVE_RING, send_ring = SEND_RING;
    struct rte_eth_dev_info info;
    int error = rte_eth_dev_info_get(port, &info);
    if (error)
        return error;
    device->queues = RTE_MIN(device->queues, RTE_MIN(info.max_rx_queues, info.max_tx_queues));
    // A memif driver uses every queue that it is given, though its peer may have rings for only the first.
    if (is_memif(&info))
        device->queues = 1;
    // Before its version 6, this device takes only a power of two.
    if (info.driver_name && !strcmp(info.driver_name, "net_vmxnet3"))
        device->queues = rte_align32prevpow2(device->queues);
    device->finishes_checksums = (info.tx_offload_capa & FINISHES) == FINISHES;

    struct rte_eth_conf config = {.rxmode.mtu = mtu, .txmode.offloads = device->finishes_checksums ? FINISHES : 0};
    uint64_t hashed = info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_TCP | RTE_ETH_RSS_UDP);
    if (device->queues > 1 && hashed) {
        config.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        config.rx_adv_conf.rss_conf.rss_hf = hashed;
    }
    needs_reopening[port] = false;
    rte_eth_dev_callback_register(port, RTE_ETH_EVENT_INTR_RESET, note_reset, NULL);
    error = rte_eth_dev_configure(port, device->queues, device->queues, &config);
    error = error ?: rte_eth_dev_adjust_nb_rx_tx_desc(port, &receive_ring, &send_ring);
    for (uint16_t queue = 0; queue < device->queues && !error; queue++) {
        error = rte_eth_rx_queue_setup(port, queue, receive_ring, rte_eth_dev_socket_id(port), NULL, pool);
        error = error ?: rte_eth_tx_queue_setup(port, queue, send_ring, rte_eth_dev_socket_id(port), NULL);
    }
    error = error ?: rte_eth_macaddr_get(port, (struct rte_ether_addr *)device->mac);
    is_starting = true;
    error = error ?: rte_eth_dev_start(port);
    is_starting = false;
    if (!error) {
        // The kernel tells a tap's reader of no multicast group or macvlan. A device that refuses has only its own MAC.
        rte_eth_allmulticast_enable(port);
        rte_eth_promiscuous_enable(port);
    }
    return error;
}

struct closing {
    uint16_t port;
    sem_t done;
};

static void stop_and_close(void *argument)
{
    struct closing *closing = argument;
    rte_eth_dev_stop(closing->port);
    is_closing = true;
    rte_eth_dev_close(closing->port);
    is_closing = false;
    sem_post(&closing->done);
}

void cw_close(uint16_t port)
{
    struct rte_eth_dev_info info = {};
    struct closing closing = {.port = port};
    rte_eth_dev_info_get(port, &info);
    sem_init(&closing.done, 0, 0);
    // DPDK's own thread frees a memif's rings when its peer goes, under no lock. So that thread must close it too.
    if (!is_memif(&info) || rte_eal_alarm_set(1, stop_and_close, &closing))
        stop_and_close(&closing);
    while (sem_wait(&closing.done)) {
    }
    if (info.device)
        rte_dev_remove(info.device);
}

bool cw_is_up(uint16_t port)
{
    struct rte_eth_link link = {};
    return !rte_eth_link_get_nowait(port, &link) && link.link_status;
}

// The frames that found a ring full, that found no buffer, and that were faulty.
void cw_losses(uint16_t port, uint64_t *losses)
{
    struct rte_eth_stats stats = {};
    rte_eth_stats_get(port, &stats);
    losses[0] = stats.imissed;
    losses[1] = stats.rx_nombuf;
    losses[2] = stats.ierrors;
}

uint16_t cw_receive(uint16_t port, uint16_t queue, struct rte_mbuf **buffers, uint16_t room)
{
    return rte_eth_rx_burst(port, queue, buffers, room);
}

uint16_t cw_send(uint16_t port, uint16_t queue, struct rte_mbuf **buffers, uint16_t count)
{
    return rte_eth_tx_burst(port, queue, buffers, count);
}

struct rte_mbuf *cw_allocate(struct rte_mempool *pool)
{
    return rte_pktmbuf_alloc(pool);
}

void cw_free(struct rte_mbuf *buffer)
{
    rte_pktmbuf_free(buffer);
}

// The offload for a checksum that lies `offset` bytes into a transport header at `start`, or zero if there is none.
static uint64_t offload_for(const struct rte_mbuf *buffer, uint16_t start, uint16_t offset)
{
    const struct rte_ether_hdr *ethernet = rte_pktmbuf_mtod(buffer, const void *);
    uint64_t transport = offset == offsetof(struct rte_tcp_hdr, cksum)         ? RTE_MBUF_F_TX_TCP_CKSUM
                         : offset == offsetof(struct rte_udp_hdr, dgram_cksum) ? RTE_MBUF_F_TX_UDP_CKSUM
                                                                               : 0;
    size_t ip_length = start - sizeof *ethernet;
    if (transport && ethernet->ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV4) && ip_length == sizeof(struct rte_ipv4_hdr))
        return transport | RTE_MBUF_F_TX_IPV4;
    if (transport && ethernet->ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV6) && ip_length == sizeof(struct rte_ipv6_hdr))
        return transport | RTE_MBUF_F_TX_IPV6;
    return 0;
}

// Leaves a checksum that the kernel has begun to the device. One behind a tag, an option or a tunnel is finished here.
bool cw_finish_checksum(uint16_t port, uint16_t queue, struct rte_mbuf *buffer, uint16_t start, uint16_t offset)
{
    if (start + offset + sizeof(uint16_t) > buffer->data_len)
        return false;
    buffer->ol_flags = offload_for(buffer, start, offset);
    if (buffer->ol_flags) {
        buffer->l2_len = RTE_ETHER_HDR_LEN;
        buffer->l3_len = start - RTE_ETHER_HDR_LEN;
        return rte_eth_tx_prepare(port, queue, &buffer, 1);
    }
    char *transport = rte_pktmbuf_mtod_offset(buffer, char *, start);
    // To UDP a zero means no checksum (RFC 768), and to everybody all ones is the same number.
    uint16_t sum = (uint16_t)~rte_raw_cksum(transport, buffer->data_len - start) ?: 0xffff;
    memcpy(transport + offset, &sum, sizeof sum);
    return true;
}
