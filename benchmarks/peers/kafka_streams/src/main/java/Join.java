import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/**
 * Kafka Streams, with a logged store in memory. The input is keyed by service, so a processor can join by request id
 * with no repartitioning. Arguments: broker, input topic, output topic, state directory.
 */
public final class Join extends ContextualProcessor<String, byte[], String, String> {
    record Span(Integer milestone, long startNs, JsonNode attrs) {}

    private static final String STORE = "open-requests";
    private static final int FIRST_TOKEN = 3;
    private static final Map<String, Integer> MILESTONES =
            Map.of("httpReq", 0, "Enqueue", 1, "BatchSchedule", 2, "sendResponse", FIRST_TOKEN);
    private static final ObjectMapper JSON = new ObjectMapper();

    /** A request's arrival, then when it was queued, then when it was scheduled, as far as it has come. */
    private KeyValueStore<String, byte[]> openRequests;

    @Override
    public void init(ProcessorContext<String, String> context) {
        super.init(context);
        openRequests = context.getStateStore(STORE);
    }

    @Override
    public void process(Record<String, byte[]> record) {
        Span span = parse(record.value());
        Integer milestone = span.milestone();
        if (milestone == null) {
            return;
        }
        JsonNode rid = span.attrs().get("rid");
        if (rid.isTextual()) {
            step(record, rid.asText(), milestone, span.startNs());
            return;
        }
        for (JsonNode entry : rid) {
            if (entry.get("iter").asInt() == 0) {
                step(record, entry.get("rid").asText(), milestone, span.startNs());
            }
        }
    }

    private void step(Record<String, byte[]> record, String requestId, int milestone, long atNs) {
        String key = record.key() + "/" + requestId;
        byte[] stored = openRequests.get(key);
        byte[] known = stored == null ? new byte[0] : stored;
        if (milestone != known.length / Long.BYTES) {
            return;
        }
        if (milestone < FIRST_TOKEN) {
            ByteBuffer times = ByteBuffer.wrap(Arrays.copyOf(known, known.length + Long.BYTES));
            openRequests.put(key, times.putLong(known.length, atNs).array());
            return;
        }
        ByteBuffer times = ByteBuffer.wrap(known);
        long arrived = times.getLong(), queued = times.getLong(), scheduled = times.getLong();
        openRequests.delete(key);
        JsonNode answer = JSON.createArrayNode().add(requestId).add(atNs - arrived).add(scheduled - queued);
        context().forward(record.withValue(answer.toString()));
    }

    /** Like the Python peers, it builds the attributes only of the spans that it needs. The name comes before them. */
    private static Span parse(byte[] value) {
        Integer milestone = null;
        long startNs = 0;
        JsonNode attrs = null;
        try (JsonParser parser = JSON.createParser(value)) {
            parser.nextToken();
            for (String field; (field = parser.nextFieldName()) != null; ) {
                parser.nextToken();
                if (field.equals("name")) {
                    milestone = MILESTONES.get(parser.getText());
                } else if (field.equals("start_ns")) {
                    startNs = parser.getLongValue();
                } else if (field.equals("attrs") && milestone != null) {
                    attrs = JSON.readTree(parser);
                } else {
                    parser.skipChildren();
                }
            }
            return new Span(milestone, startNs, attrs);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    public static void main(String[] arguments) {
        String broker = arguments[0], source = arguments[1], sink = arguments[2], stateDir = arguments[3];
        StreamsBuilder builder = new StreamsBuilder();
        builder.addStateStore(
                Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore(STORE), Serdes.String(), Serdes.ByteArray()));
        builder.stream(source, Consumed.with(Serdes.String(), Serdes.ByteArray()))
                .process(Join::new, STORE)
                .to(sink, Produced.with(Serdes.String(), Serdes.String()));

        Properties config = new Properties();
        config.put(StreamsConfig.APPLICATION_ID_CONFIG, source);
        config.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, broker);
        config.put(StreamsConfig.STATE_DIR_CONFIG, stateDir);
        config.put(StreamsConfig.BUFFERED_RECORDS_PER_PARTITION_CONFIG, 20_000);
        config.put(StreamsConfig.consumerPrefix("max.poll.records"), 10_000);
        config.put(StreamsConfig.consumerPrefix("max.partition.fetch.bytes"), 4 << 20);
        new KafkaStreams(builder.build(), config).start();
    }
}
